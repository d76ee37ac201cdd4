// Package cluster is a handle on the running lab, for tests, the demo and the benchmark. It needs root.
package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"drover.dev/drover/hack/lab/cache"
)

const (
	// StateDir holds all that the lab writes. There is one lab per host.
	StateDir = "/var/lib/drover-lab"
	// Kubeconfig is the administrator's. Its server can be reached only from the lab's network.
	Kubeconfig = StateDir + "/admin.conf"
	// StateFile holds the State.
	StateFile = StateDir + "/state.json"
	// StateVersion is the version of State.
	StateVersion = 1
)

// The images that every node has.
const (
	PauseImage = "lab.local/pause:1"
	// RedisImage runs redis-server with no persistence and no password. It also has redis-cli,
	// redis-benchmark, a shell and coreutils.
	RedisImage = "lab.local/redis:1"
)

// CNI is what connects the pods of different nodes. Without one, plain routes do.
type CNI string

// CNIFlannel is flannel over VXLAN.
const CNIFlannel CNI = "flannel"

// ErrDown means that no complete lab is running.
var ErrDown = errors.New("the lab is not running: start it with `make build && bin/lab up`")

// State is what `lab up` records before it makes anything.
type State struct {
	Version int
	// Cgroups is the lab's cgroup in each hierarchy. Every process of the lab is below them.
	Cgroups []string
	// Checkout is the source tree whose bin and deploy folders are installed.
	Checkout  string
	Parts     cache.Parts
	Versions  cache.Versions `json:",omitzero"`
	DualStack bool
	ProxyMode string
	CNI       CNI `json:",omitempty"`
	// VM is set if the nodes are virtual machines.
	VM *VMState `json:",omitempty"`
	// Booted is set once every machine runs, with its network and credentials.
	Booted bool
}

// ReadState returns the state of the last lab, which may have crashed.
func ReadState() (State, error) {
	var state State
	content, err := os.ReadFile(StateFile)
	if err != nil {
		return state, err
	}
	if err := json.Unmarshal(content, &state); err != nil {
		return state, fmt.Errorf("read %s: %w", StateFile, err)
	}
	if state.Version != StateVersion {
		return state, fmt.Errorf("%s has version %d, not %d: take the lab down with the program that started it",
			StateFile, state.Version, StateVersion)
	}
	return state, nil
}

// Lab is the running lab. It is safe for concurrent use, and stale once the lab has been down.
type Lab struct {
	State
	// ControlPlane runs etcd, the API server, the controller manager and the scheduler. It is no Node.
	ControlPlane *Machine
	// Nodes are node1, node2 and node3.
	Nodes []*Machine
}

// Open finds the running lab, or fails with ErrDown.
func Open() (*Lab, error) {
	state, err := ReadState()
	switch {
	case errors.Is(err, os.ErrPermission):
		return nil, fmt.Errorf("the lab needs root: %w", err)
	case errors.Is(err, os.ErrNotExist), err == nil && !state.Booted:
		return nil, ErrDown
	case err != nil:
		return nil, err
	}
	return Attach(state)
}

// Attach finds the machines of a lab that may still be starting.
func Attach(state State) (*Lab, error) {
	var machines []*Machine
	for index, name := range MachineNames() {
		machine, err := attach(state, name, index)
		if err != nil {
			return nil, fmt.Errorf("%w (%s: %w)", ErrDown, name, err)
		}
		if state.VM != nil && index > 0 {
			machine = asVM(machine)
		}
		machines = append(machines, machine)
	}
	return &Lab{State: state, ControlPlane: machines[0], Nodes: machines[1:]}, nil
}

// MachineNames lists the control plane, then the nodes.
func MachineNames() []string {
	return []string{"control", "node1", "node2", "node3"}
}

// Machines returns the control plane, then the nodes.
func (l *Lab) Machines() []*Machine {
	return append([]*Machine{l.ControlPlane}, l.Nodes...)
}

// Node returns the machine with the given name.
func (l *Lab) Node(name string) (*Machine, error) {
	for _, machine := range l.Machines() {
		if machine.Name == name {
			return machine, nil
		}
	}
	return nil, fmt.Errorf("the lab has no node %q, only %s", name, strings.Join(MachineNames(), ", "))
}

// DialContext dials from the control plane, which reaches nodes and pods but not ClusterIPs.
func (l *Lab) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return l.ControlPlane.DialContext(ctx, network, address)
}

// RESTConfig returns an administrator's configuration that dials into the lab, with no rate limit.
// client-go's exec and port-forward ignore the dialer: use Kubectl for those.
func (l *Lab) RESTConfig() (*rest.Config, error) {
	config, err := clientcmd.BuildConfigFromFlags("", Kubeconfig)
	if err != nil {
		return nil, err
	}
	config.Dial, config.QPS = l.DialContext, -1
	config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	return config, nil
}

// Kubectl returns a command that runs kubectl as the administrator, with the checkout's plugins.
// It sees the caller's files and the control plane's network.
func (l *Lab) Kubectl(ctx context.Context, args ...string) *exec.Cmd {
	return l.Admin(ctx, filepath.Join(l.Parts.Kubernetes, "bin/kubectl"), args...)
}

// Helm is Kubectl for helm, which it fetches first if need be.
func (l *Lab) Helm(ctx context.Context, args ...string) (*exec.Cmd, error) {
	helm, err := cache.Helm(ctx)
	return l.Admin(ctx, helm, args...), err
}

// Admin is Kubectl for any program, which finds kubectl on its PATH.
func (l *Lab) Admin(ctx context.Context, program string, args ...string) *exec.Cmd {
	programs := filepath.Join(l.Parts.Kubernetes, "bin")
	cmd := exec.CommandContext(ctx, "nsenter", append([]string{"--net=" + l.ControlPlane.NetNS(), program}, args...)...)
	// One value per name: a caller may hand this environment to exec(2), which keeps duplicates.
	cmd.Env = append(os.Environ(),
		"KUBECONFIG="+Kubeconfig,
		"KUBECACHEDIR="+filepath.Join(StateDir, "kubectl-cache"),
		"NO_PROXY=*",
		"PATH="+filepath.Join(l.Checkout, "bin")+":"+programs+":"+os.Getenv("PATH"),
	)
	cmd.Env = cmd.Environ()
	return cmd
}
