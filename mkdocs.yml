site_name: xbottleneck
site_description: Make a timm image model explain itself, and measure whether to believe it.
theme:
  name: readthedocs
  highlightjs: false
extra_css: [tables.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: index.md
  - Using it:
      - models.md
      - data.md
      - concept-models.md
      - corrections.md
      - analyses.md
      - debates.md
      - saliency.md
      - comparing.md
      - report.md
      - scale.md
  - Extending it:
      - plugin-tutorial.md
      - plugins.md
      - architecture.md
  - Results:
      - results.md
      - debate-results.md
      - comparison-results.md
      - plugin-results.md
      - speed-results.md
  - Look-up:
      - reference.md
      - saved-format.md
