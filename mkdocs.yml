site_name: xbottleneck
site_description: Find out what an image classifier relies on, and how far to believe each explanation.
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
  - tutorial.md
  - What you bring:
      - models.md
      - setup.md
      - data.md
  - Why does my model decide so?:
      - audit.md
      - cues.md
      - repair.md
      - debates.md
      - saliency.md
      - words.md
  - Can a person correct it?:
      - concept-models.md
      - own-loop.md
      - corrections.md
      - places.md
  - Should I believe it?:
      - comparing.md
      - comparison-results.md
      - analyses.md
      - statistics.md
      - audit-results.md
      - results.md
      - speed-results.md
  - How do I share and run it?:
      - report.md
      - outputs.md
      - scale.md
  - How do I extend it?:
      - plugin-tutorial.md
      - plugins.md
      - architecture.md
  - Look-up:
      - glossary.md
      - reference.md
      - api.md
      - saved-format.md
