site_name: Retinue
site_description: Teams of LLM agents, with a cost preview and a budget.
strict: true
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # web fonts would be fetched from a third party
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/site_links.py

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub gives, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            extensions: [docs/reference/tidy.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

nav:
  - Start:
      - index.md
      - Tutorial: tutorial.md
      - glossary.md
      - troubleshooting.md
  - Guides:
      - bulk-jobs.md
      - spending-less.md
      - support-service.md
      - gateway.md
      - debugging.md
      - cluster.md
  - Topics:
      - Building a team: [roles.md, teams.md, plans.md, topologies.md, blackboard.md]
      - Models: [models.md, server-differences.md]
      - Tools and data: [tools.md, tool-sources.md, tables.md, files.md, memory.md, relations.md, history.md]
      - Cost: [previews.md, budgets.md, quality.md, quality-method.md, batches.md]
      - When a run goes wrong: [durability.md, completeness.md, outages.md]
      - Checking a team: [testing.md, evaluation.md, reports.md]
      - In production: [serving.md, intake.md, screening.md, monitoring.md, funnel.md, learning.md]
  - Reference:
      - reference/index.md
      - command-line.md
      - retinue:
          - reference/roles.md
          - reference/teams.md
          - reference/runs.md
          - reference/costs.md
          - reference/models.md
          - reference/tools.md
          - reference/memory.md
          - reference/errors.md
          - reference/returned.md
      - Other modules:
          - reference/events.md
          - reference/topology.md
          - reference/testing.md
          - reference/evaluation.md
          - reference/monitoring.md
          - reference/service.md
  - About:
      - changelog.md
      - performance.md
      - architecture.md
