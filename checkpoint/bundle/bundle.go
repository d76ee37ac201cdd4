// Package bundle reads the folder that containerd keeps for a running container.
package bundle

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/ttrpc"
	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
)

const shimPathFile = "shim-binary-path"

// Bundle is the path of an OCI bundle, .../NAMESPACE/ID.
type Bundle string

// ID is the container's ID.
func (b Bundle) ID() string { return filepath.Base(string(b)) }

// File returns the path of a file in the bundle.
func (b Bundle) File(name string) string { return filepath.Join(string(b), name) }

// Sibling returns the bundle of another container in the same namespace.
func (b Bundle) Sibling(id string) Bundle { return Bundle(filepath.Join(filepath.Dir(string(b)), id)) }

// Rootfs is where the container's root is mounted on the node.
func (b Bundle) Rootfs() string { return b.File("rootfs") }

// Spec reads the container's OCI configuration.
func (b Bundle) Spec() (*specs.Spec, error) { return readJSON[specs.Spec](b, "config.json") }

// Pid returns the container's first process. The CRI does not know it for a
// container that was parked when it started.
func (b Bundle) Pid() (int, error) {
	text, err := os.ReadFile(b.File("init.pid"))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// Cgroup returns that of a running container.
func (b Bundle) Cgroup() (freezer.Cgroup, error) {
	pid, err := b.Pid()
	if err != nil {
		return "", err
	}
	return freezer.OfContainer(pid, b.ID())
}

// PidsByInnerPid lists the processes of a running container.
func (b Bundle) PidsByInnerPid() (map[int]int, error) {
	cgroup, err := b.Cgroup()
	if err != nil {
		return nil, err
	}
	return cgroup.PidsByInnerPid()
}

// InNamespace calls do on a thread that has entered a namespace which the container has from its pod.
func (b Bundle) InNamespace(kind specs.LinuxNamespaceType, do func() error) error {
	spec, err := b.Spec()
	if err != nil {
		return err
	}
	path := Joined(spec, kind)
	if path == "" {
		return fmt.Errorf("the container does not join its pod's %s namespace", kind)
	}
	return proc.InNamespace(path, do)
}

// CgroupPath returns the path of a container's cgroup in each hierarchy, also where the spec has systemd's "a-b.slice:prefix:name".
func CgroupPath(spec *specs.Spec) string {
	slice, unit, isSystemd := strings.Cut(spec.Linux.CgroupsPath, ".slice:")
	if !isSystemd {
		return spec.Linux.CgroupsPath
	}
	path := "/"
	for i, char := range slice + "-" {
		if char == '-' {
			path += slice[:i] + ".slice/"
		}
	}
	return path + strings.Replace(unit, ":", "-", 1) + ".scope"
}

// SharesPids reports whether a container is in its pod's PID namespace.
func SharesPids(spec *specs.Spec) bool { return Joined(spec, specs.PIDNamespace) != "" }

// Joined returns the path of a namespace that a container has joined, or "".
func Joined(spec *specs.Spec, kind specs.LinuxNamespaceType) string {
	for _, ns := range spec.Linux.Namespaces {
		if ns.Type == kind {
			return ns.Path
		}
	}
	return ""
}

// Shim returns the name of the container's shim program.
func (b Bundle) Shim() (string, error) {
	path, err := os.ReadFile(b.File(shimPathFile))
	return filepath.Base(string(path)), err
}

// DialShim connects to the container's shim.
func (b Bundle) DialShim(ctx context.Context) (*ttrpc.Client, error) {
	bootstrap, err := readJSON[struct{ Address string }](b, "bootstrap.json")
	if err != nil {
		return nil, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", strings.TrimPrefix(bootstrap.Address, "unix://"))
	if err != nil {
		return nil, fmt.Errorf("reach the shim: %w", err)
	}
	return ttrpc.NewClient(conn), nil
}

// Namespace is the containerd namespace of the container.
func (b Bundle) Namespace() string { return filepath.Base(filepath.Dir(string(b))) }

// Runtime is the OCI runtime that made a container, with its state folder.
type Runtime struct {
	Binary string `json:"binary_name"`
	Root   string `json:"root"`
}

// Runtime reads what the shim runs for this container.
func (b Bundle) Runtime() (Runtime, error) {
	runtime, err := readJSON[Runtime](b, "options.json")
	if err != nil {
		return Runtime{}, err
	}
	if runtime.Binary == "" {
		runtime.Binary = "runc"
	}
	if runtime.Root == "" {
		runtime.Root = "/run/containerd/runc"
	}
	runtime.Root = filepath.Join(runtime.Root, b.Namespace())
	return *runtime, nil
}

func readJSON[T any](b Bundle, name string) (*T, error) {
	data, err := os.ReadFile(b.File(name))
	if err != nil {
		return nil, err
	}
	value := new(T)
	if err := json.Unmarshal(data, value); err != nil {
		return nil, fmt.Errorf("read %s: %w", b.File(name), err)
	}
	return value, nil
}
