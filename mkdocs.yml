site_name: otx
site_description: From a folder of labelled images to a small, fast model on an edge device.
site_dir: build/site
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/build_hooks.py]
watch: [README.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # it would load a script from another host
extra_css: [site.css, highlight.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options: {heading_level: 3, show_root_heading: true, show_source: false, filters: ["!^_"]}

nav:
  - Start: index.md
  - Guides:
      - no-labels.md
      - choose.md
      - to-a-device.md
      - improve.md
      - on-a-line.md
      - embedding.md
      - plugins.md
      - coming-from.md
      - from-otx-1.6.md
  - Basics: [commands.md, data.md, parameters.md, benchmarks.md]
  - Tasks: [classification.md, detection.md, keypoints.md, detector-backends.md, segmentation.md, anomaly.md, actions.md, prompting.md]
  - Training: [training.md, few-labels.md, experiments.md, tracking.md, clusters.md, reports.md, explain.md]
  - Shipping: [export.md, end-to-end.md, inference.md, serving.md, drift.md, deployment.md]
  - Code: [python.md, entity-api.md, architecture.md, changelog.md]
