export CGO_ENABLED := 0

VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
LDFLAGS := -s -w -X drover.dev/drover/internal/version.Version=$(VERSION)
BUILDFLAGS := -ldflags '$(LDFLAGS)' -ldflags './cmd/drover-helper=$(LDFLAGS) -E start'

.PHONY: build dist generate lint verify test test-all test-unit test-simulation test-e2e test-iptables test-flannel test-faults test-programs test-programs-vm test-vm test-dist test-upgrade test-newest test-oldest fuzz demo bench bench-scale host-packages clean

build:
	go build $(BUILDFLAGS) -o bin/ ./cmd/... ./hack/...

ARCHITECTURES ?= amd64 arm64
REGISTRY ?= drover.dev

# Everything that operators install, in dist/.
dist: host-packages build
	for arch in $(ARCHITECTURES); do GOARCH=$$arch go build $(BUILDFLAGS) -o bin/$$arch/ ./cmd/... || exit; done
	bin/dist -registry '$(REGISTRY)' $(ARCHITECTURES)

include hack/tools.mk hack/bpf.mk

# $(call protoc,PLUGIN,FOLDER) runs protoc-gen-PLUGIN on the .proto files below FOLDER.
protoc = $(BUF) generate --path $(2) --template \
	'{"version":"v2","plugins":[{"local":"$($(1))","out":".","opt":"paths=source_relative"}]}'

generate: $(CONTROLLER_GEN) $(BUF) $(PROTOC_GEN_GO) $(PROTOC_GEN_GO_GRPC) $(PROTOC_GEN_GO_TTRPC)
	$(CONTROLLER_GEN) object crd paths=./api/... output:crd:dir=deploy/kubernetes/crds
	go run ./hack/apidoc deploy/kubernetes/crds/*.yaml >docs/reference/api.md
	$(call protoc,PROTOC_GEN_GO,proto)
	$(call protoc,PROTOC_GEN_GO_GRPC,proto/agent/v1)
	$(call protoc,PROTOC_GEN_GO_GRPC,proto/connections/v1)
	$(call protoc,PROTOC_GEN_GO_TTRPC,proto/shim/v1)

# Narrow it with, for instance, `make lint PACKAGES=./shim/...`.
PACKAGES ?= ./...

# The cache holds absolute paths, so each checkout has its own.
lint: $(GOLANGCI_LINT)
	GOLANGCI_LINT_CACHE=$(abspath bin/lint-cache) $(GOLANGCI_LINT) run $(PACKAGES)

CHECKSUM_GENERATED := find api proto deploy/kubernetes/crds docs/reference/api.md -type f -exec sha256sum {} + | sort -k2

verify: lint
	go vet -tags defects ./...
	go mod tidy -diff
	$(CHECKSUM_GENERATED) >bin/generated.sha256
	$(MAKE) generate
	@$(CHECKSUM_GENERATED) | diff bin/generated.sha256 - || \
		{ echo 'Generated files were out of date: commit what `make generate` wrote.' >&2; exit 1; }

# The simulation's model has no locks, since its schedule runs one step at a time. The race detector cannot see that.
# `make verify` vets all code, once.
test-unit: host-packages
	go test -vet=off ./test/simulation ./cmd/...
	CGO_ENABLED=1 go test -vet=off -race $$(go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}{{end}}' ./... | grep -vxE 'drover.dev/drover/(cmd/.*|test/(simulation|e2e|faults|programs|vm|dist|upgrade))')

# What the lab needs to build its nodes, the network tests to build theirs, and test/guests/churn. The lab fetches the rest itself.
HOST_PACKAGES := mmdebstrap debian-archive-keyring gpg e2fsprogs iproute2 nftables iptables gcc libc6-dev

host-packages:
	@test "$$(id -u)" = 0 || { echo 'The lab needs root.' >&2; exit 1; }
	@test "$$(dpkg-query -W -f '$${Status}\n' $(HOST_PACKAGES) 2>/dev/null | grep -c ' installed$$')" = $(words $(HOST_PACKAGES)) || \
		{ apt-get update; DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $(HOST_PACKAGES); }

# $(call in-lab,COMMAND[,FLAGS]) runs COMMAND with the lab up, and takes the lab down however that ends.
in-lab = trap 'bin/lab down' EXIT; trap 'exit 130' INT TERM; bin/lab up $(2) && $(1)

test: host-packages build test-unit
	$(call in-lab,go test -vet=off -count=1 -short -parallel=4 -timeout=35m ./test/e2e)

# Every lane, one after the other, since they share the lab.
test-all:
	for lane in test-unit test-simulation fuzz test-e2e test-iptables test-flannel test-faults test-programs test-upgrade test-dist test-newest test-oldest test-vm test-programs-vm; do $(MAKE) $$lane || exit; done

# More schedules than test-unit runs, and defects that its checkers must find.
test-simulation:
	go test -count=1 -timeout=60m -tags defects ./test/simulation -schedules 100000

# Also those that `make test` skips, to keep CI short.
test-e2e: host-packages build
	$(call in-lab,go test -count=1 -parallel=4 -timeout=150m ./test/e2e)

# The tests of connections again, under kube-proxy's other mode.
test-iptables: host-packages build
	$(call in-lab,bin/lab up --proxy-mode iptables && go test -count=1 -timeout=15m ./test/e2e -run '$(CONNECTION_TESTS)')

CONNECTION_TESTS = $(shell sed -n 's/^func \(Test[A-Za-z]*\).*/\1/p' test/e2e/connections_test.go test/e2e/clients_test.go test/e2e/relays_test.go | paste -sd'|')

# All of test-e2e under flannel. The first run compiles it.
test-flannel: host-packages build
	$(call in-lab,go test -count=1 -parallel=4 -timeout=150m ./test/e2e,--cni flannel)

# Every fault in every phase, and the long run of moves.
test-faults: host-packages build
	$(call in-lab,go test -count=1 -timeout=120m -v ./test/faults)

# Programs from Debian, each moved twice under load. Rewrites their table in docs/reference/programs.md.
test-programs: host-packages build
	$(call in-lab,go test -count=1 -v -parallel=2 -timeout=45m ./test/programs)

# On nodes with Debian's kernel, systemd and cgroup v2, which also can dump the programs that drop root.
test-vm: host-packages build
	$(call in-lab,go test -count=1 -v -parallel=2 -timeout=90m -p 1 ./test/vm ./test/programs -run '$(VM_TESTS)',--vm)

VM_TESTS ?= ^TestVM|^TestProgramsThatDropRoot/postgresql

test-programs-vm:
	$(MAKE) test-vm VM_TESTS=^TestProgramsThatDropRoot

# Follows the manual on bare nodes, with the artifacts of `make dist`.
test-dist: dist
	$(call in-lab,go test -count=1 -v -timeout=15m ./test/dist,--no-drover)

LAST_RELEASE := 35a23a8

test-upgrade: host-packages build
	rm -rf bin/released && mkdir bin/released && git archive $(LAST_RELEASE) | tar -x -C bin/released
	$(MAKE) -C bin/released build VERSION=$(LAST_RELEASE)
	trap 'bin/lab down' EXIT; bin/released/bin/lab up && go test -count=1 -v ./test/upgrade

# All of test-e2e from those artifacts, on the newest releases. The first run compiles them.
test-newest: dist
	$(call in-lab,go test -count=1 -parallel=4 -timeout=150m ./test/e2e,--dist dist --kubernetes 1.37.2 --containerd 2.4.2)

# What depends most on containerd, on the oldest that Drover serves. The first run compiles it.
test-oldest: host-packages build
	$(call in-lab,go test -count=1 -parallel=4 -timeout=20m ./test/e2e -run 'Stock.*Connections|EngineMovesRedis|ShareTheirPids|UninstallUndoes|Doctor',--containerd 2.0.14)

# Runs each fuzz target for that long. Their seeds run with the unit tests.
FUZZTIME ?= 10s

fuzz: host-packages
	@git grep -o '^func Fuzz[A-Za-z0-9]*' -- '*_test.go' | while IFS=': ' read -r file _ target; do \
		echo "$$target"; go test "./$$(dirname "$$file")" -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 20x $(FUZZFLAGS) || exit; \
	done

demo: host-packages build
	bin/lab up
	bin/demo

bench: host-packages build
	bin/lab up
	bin/bench $(BENCHFLAGS)

# The controller and the agents among 1,000 simulated nodes and 30,000 pods.
bench-scale: host-packages build
	$(call in-lab,bin/scale $(BENCHFLAGS))

clean:
	rm -rf bin dist
