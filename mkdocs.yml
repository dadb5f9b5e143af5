site_name: xbottleneck
site_description: Concept bottlenecks, visual debates and a fair benchmark of explainers, for any timm model.
theme:
  name: readthedocs
  highlightjs: false
extra_css: [tables.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_bases: false
            docstring_options: {warnings: false}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: index.md
  - Tutorials:
      - concept-tutorial.md
      - benchmark-tutorial.md
      - plugin-tutorial.md
      - tutorial.md
  - Your model and data:
      - models.md
      - setup.md
      - data.md
  - Concepts and debates:
      - concept-models.md
      - own-loop.md
      - corrections.md
      - places.md
      - words.md
      - analyses.md
      - debates.md
  - Benchmarks and plugins:
      - saliency.md
      - comparing.md
      - plugins.md
  - Shortcuts:
      - audit.md
      - cues.md
      - repair.md
  - Sharing and deploying:
      - report.md
      - outputs.md
      - scale.md
  - Results:
      - results.md
      - comparison-results.md
      - audit-results.md
      - speed-results.md
      - statistics.md
  - Reference:
      - glossary.md
      - reference.md
      - api.md
      - saved-format.md
      - architecture.md
