# The checks of `make lint`, on the files of a commit. They run from .venv and node_modules, at the pinned versions.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: ^csrc/
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types_or: [python, pyi]
        exclude: ^tests/
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^renderkit/
        pass_filenames: false
      - id: biome
        name: biome
        entry: node_modules/.bin/biome check --write --error-on-warnings
        language: system
        files: ^renderkit/io/page/.*\.(js|css)$
      - id: tsc
        name: tsc
        entry: node_modules/.bin/tsc
        language: system
        files: ^renderkit/io/page/.*\.js$
        pass_filenames: false
