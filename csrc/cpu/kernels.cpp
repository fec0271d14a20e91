#include "cpu/kernels.h"

namespace prl::PRL_ISA {

extern const Kernels kKernels;
const Kernels kKernels = {run_filter,
                          all_in_unit_interval,
                          normalize,
                          normalize_backward,
                          resample,
                          step,
                          gather,
                          gather_backward,
                          gather_in_place,
                          moment,
                          moment_backward,
                          quantile,
                          density,
                          noise,
                          sample,
                          gru,
                          gru_backward,
                          gaussian,
                          gaussian_backward,
                          norm_relu,
                          norm_relu_backward};

}  // namespace prl::PRL_ISA
