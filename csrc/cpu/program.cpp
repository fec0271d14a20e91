#include "cpu/program.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace prl {
namespace {

constexpr Index kMostSlots = 1 << 22;

void require(bool valid, const char* what) {
  if (!valid) throw std::invalid_argument(std::string("a compiled filter has bad ") + what);
}

bool within(Index value, Index begin, Index end) { return begin <= value && value < end; }

bool uses_site(Operation operation) {
  return operation == Operation::load || operation == Operation::accumulate;
}

int count_columns(const std::vector<FilterPlan::Array>& leaves) {
  Index columns = 0;
  for (const auto& [element, width] : leaves) {
    require(within(element, 0, kByte + 1) && within(width, 0, kMostSlots - columns), "leaves");
    columns += width;
  }
  return int(columns);
}

}  // namespace

#define PRL_NAME(name, ...) #name,
const std::vector<const char*> kOperationNames = {PRL_POINTWISE(PRL_NAME) PRL_SPECIAL(PRL_NAME)};

Program::Program(const std::array<int, 5>& counts, const std::vector<int>& wide,
                 std::vector<double> constants_, const std::array<Code, kLevels>& listing,
                 std::vector<std::pair<int, int>> broadcasts_, int pause_)
    : constants(std::move(constants_)), broadcasts(std::move(broadcasts_)), pause(pause_) {
  for (const int count : counts) require(within(count, 0, kMostSlots), "slot counts");
  inputs = counts[0], outputs = counts[1];
  first_series = inputs + outputs + counts[2], first_uniform = first_series + counts[3];
  slots = first_uniform + counts[4];
  require(Index(constants.size()) <= counts[4] && within(pause, first_uniform, slots), "uniforms");
  is_wide.resize(slots);
  for (const int slot : wide) {
    require(within(slot, inputs + outputs, slots) && slot != pause, "types");
    is_wide[slot] = true;
  }
  for (const auto& [from, to] : broadcasts) {
    require(within(from, first_series, first_uniform) && within(to, first_uniform, slots), "broadcasts");
    require(is_wide[from] == is_wide[to], "types");
  }

  const int begin[] = {first_uniform, first_series, 0}, end[] = {slots, first_uniform, first_series};
  std::vector<bool> is_read(inputs);
  for (int level = 0; level < kLevels; ++level) {
    for (const auto& [number, result, a, b, c, d, e, immediate] : listing[level]) {
      const auto operation = Operation(number);
      require(within(number, 0, int(Operation::kCount)) && immediate >= 0, "operations");
      require(within(result, std::max(begin[level], inputs), end[level]), "results");
      for (const int operand : {a, b, c, d, e}) {
        require(within(operand, begin[level], end[level]) || within(operand, first_uniform, slots),
                "operands");
        const bool converts = operation == Operation::copy && operand == a;
        require(is_wide[operand] == is_wide[result] || converts || operand >= first_uniform, "types");
        if (operand < inputs) is_read[operand] = true;
      }
      if (operation == Operation::dot_add || operation == Operation::sub_dot)
        require(b < first_uniform && d < first_uniform, "operands");
      if (operation >= Operation::time && operation != Operation::load && operation != Operation::check)
        require(level == (operation <= Operation::position ? kStepLevel : kParticleLevel), "levels");
      code[level].push_back({operation, result, a, b, c, d, e, immediate});
    }
  }
  for (int input = 0; input < inputs; ++input) {
    if (is_read[input]) read.push_back(input);
  }
}

FilterPlan::FilterPlan(bool wide, Index filters, std::vector<Stage> stages_, std::vector<Array> tables_,
                       std::vector<Site> sites_, std::vector<Array> start_leaves_, std::vector<Array> leaves_,
                       int weights)
    : wide(wide),
      filters(filters),
      stages(std::move(stages_)),
      tables(std::move(tables_)),
      sites(std::move(sites_)),
      start_leaves(std::move(start_leaves_)),
      leaves(std::move(leaves_)),
      weights(weights) {
  require(filters >= 0 && !stages.empty() && within(weights, kFloat, kDouble + 1), "sizes");
  made = columns = count_columns(leaves);
  require(start_leaves.empty() || count_columns(start_leaves) == columns, "leaves");
  for (const auto& [element, size] : tables) require(within(element, 0, kByte + 1) && size >= 0, "tables");
  for (const Site& site : sites) {
    require(within(site.table, 0, tables.size()) && site.size > 0 && site.stride >= 0, "sites");
    require(site.starts.size() == 1 || Index(site.starts.size()) == filters, "sites");
    const Index size = tables[site.table].second;
    require(site.size <= size && site.size - 1 <= size / std::max<Index>(site.stride, 1), "sites");
    for (const Index start : site.starts)
      require(within(start, 0, size - (site.size - 1) * site.stride), "sites");
    require(site.gradient == -1 || site.gradient == gradients, "gradients");
    if (site.gradient >= 0) gradients += site.size;
  }

  const auto check_sites = [&](const Program& program, bool backward) {
    for (const auto& code : program.code) {
      for (const Instruction& instruction : code) {
        if (!uses_site(instruction.operation)) continue;
        require(instruction.immediate < Index(sites.size()), "sites");
        if (instruction.operation == Operation::accumulate)
          require(backward && sites[instruction.immediate].gradient >= 0, "gradients");
      }
    }
  };
  if (stages[0].backward) adjoints = stages[0].backward->outputs;
  for (const Stage& stage : stages) {
    const bool starts = &stage == &stages[0] && start_leaves.empty();
    const int kept = stage.advance.outputs - 1;
    require(stage.advance.inputs == (starts ? 0 : columns + stage.look_ahead.has_value()) && kept >= columns,
            "stages");
    check_sites(stage.advance, false);
    made = std::max(made, kept);
    if (const auto& look = stage.look_ahead) {
      require(!starts && look->inputs == columns && look->outputs == 2, "look-aheads");
      check_sites(*look, false);
    }
    require(stage.backward.has_value() == stages[0].backward.has_value(), "stages");
    if (const auto& backward = stage.backward) {
      require(backward->inputs == columns + kept + adjoints + 1 && backward->outputs == adjoints, "stages");
      check_sites(*backward, true);
    }
  }
}

}  // namespace prl
