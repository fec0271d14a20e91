site_name: particlerl
site_description: Fast, correct particle filters for PyTorch, and POMDP agents built on them
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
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
  - changelog.md
not_in_nav: /examples/
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
hooks: [scripts/site_pages.py]
markdown_extensions: [pymdownx.superfences, tables, toc: {permalink: true, toc_depth: 3}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_"]
