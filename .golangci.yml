version: "2"

run:
  allow-serial-runners: true
  build-tags: [defects]

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - forbidigo
    - misspell
    - nolintlint
    - revive
    - unconvert
    - usestdlibvars
  settings:
    depguard:
      rules:
        libraries:
          files: ["${base-path}/checkpoint/**", "${base-path}/network/**", "${base-path}/transfer/**"]
          deny:
            - {pkg: drover.dev/drover/api/v1alpha1, desc: "class errors with internal/errclass"}
            - {pkg: drover.dev/drover/controller, desc: imports point down}
            - {pkg: drover.dev/drover/kubelet-plugin, desc: imports point down}
            - {pkg: drover.dev/drover/shim, desc: imports point down}
        steps:
          files: ["${base-path}/kubelet-plugin/source/**", "${base-path}/kubelet-plugin/target/**"]
          deny:
            - {pkg: drover.dev/drover/kubelet-plugin/machine, desc: the simulation stands in for it}
            - {pkg: os, desc: the simulation sees only what goes through the interfaces}
    forbidigo:
      analyze-types: true
      forbid:
        - {pattern: '^image\.(Write|WriteRecords|Rewrite|Edit|EditInventory|Pagemap\.Write)$', pkg: criu/image$, msg: a change to CRIU's images belongs in checkpoint/criu/fixups}
    staticcheck:
      dot-import-whitelist: [drover.dev/drover/test/harness]
    misspell:
      ignore-rules: [mosquitto]
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
        - name: error-naming
        - name: error-return
        - name: exported
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
  exclusions:
    rules:
      - {linters: [forbidigo], path: '^checkpoint/criu/(fixups|image)/|_test\.go$'}
      - {linters: [revive], path: ^test/harness/, text: '^exported:'}
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
