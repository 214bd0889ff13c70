site_name: rnnjax
site_description: Fast training of recurrent networks in JAX
use_directory_urls: false  # so that the site also works from a folder
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another host
  navigation_depth: 2
hooks: [scripts/site_files.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_source: false
            show_root_heading: true
            separate_signature: true
            members_order: source
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - migrating.md
  - Tasks:
      - tables.md
      - forecasting.md
      - labels.md
      - text.md
      - data.md
  - Models:
      - models.md
      - cells.md
      - matrix.md
      - custom.md
      - objectives.md
  - Training:
      - training.md
      - runs.md
      - notebooks.md
      - experiments.md
      - sweeps.md
      - export.md
  - Speed and scale:
      - benchmarks.md
      - performance.md
      - gpu.md
      - memory.md
      - troubleshooting.md
  - Reference:
      - config.md
      - python.md
      - reliability.md
      - architecture.md
      - contributing.md
