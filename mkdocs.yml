site_name: treadle
site_dir: build/site
strict: true
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/hooks.py]
watch: [src]

# The site asks nothing of a third party: no web fonts, analytics or repository widget.
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/hooks.py]
            docstring_options:
              warnings: false  # An entry may describe several arguments.
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Home: index.md
      - tutorial.md
      - coming-from.md
      - plain-loop.md
  - Recipes: []  # docs/hooks.py lists docs/recipes here.
  - Training:
      - training.md
      - data.md
      - transforms.md
      - metrics.md
      - optimizers.md
      - schedules.md
      - updates.md
      - extending.md
  - Runs:
      - runs.md
      - saving.md
      - configs.md
      - loggers.md
      - diagnosis.md
  - Models:
      - transfer.md
      - hugging-face.md
      - series.md
      - sklearn.md
      - ensembles.md
  - Speed and scale:
      - compilation.md
      - gpu.md
      - parallel.md
      - sharding.md
      - performance.md
      - platforms.md
  - Reference:
      - reference/trainer.md
      - reference/data.md
      - reference/tasks.md
      - reference/optimizers.md
      - reference/callbacks.md
      - reference/metrics.md
      - reference/runs.md
      - reference/diagnosis.md
      - reference/loggers.md
      - reference/distributed.md
      - reference/ensembles.md
      - reference/sklearn.md
  - Internals:
      - architecture.md
      - run-format.md
