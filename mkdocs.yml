# Build it with `python scripts/manual.py`, which gathers the pages first.
site_name: particlerl
site_description: Fast, correct particle filters for PyTorch, and POMDP agents built on them
docs_dir: build/manual
use_directory_urls: false
theme:
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
nav:
  - index.md
  - install.md
  - Filters:
      - smc.md
      - compiled.md
      - gradients.md
      - inference.md
      - tutorials.md
      - ops.md
      - switching.md
  - Agents:
      - training.md
      - agents.md
      - known-model.md
      - pixels.md
      - environments.md
      - tabular.md
  - gpu.md
  - results.md
  - Reference:
      - reference/smc.md
      - reference/ops.md
      - reference/agents.md
      - reference/settings.md
  - architecture.md
  - CHANGELOG.md
extra_css: [site.css]
validation: {not_found: warn, anchors: warn}
markdown_extensions: [pymdownx.superfences, tables, toc: {permalink: true, toc_depth: 3}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_"]
