package cluster

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"

	"github.com/containernetworking/plugins/pkg/ns"

	"drover.dev/drover/hack/lab/cgroup"
	"drover.dev/drover/hack/lab/machine"
	"drover.dev/drover/hack/lab/qemu"
	"drover.dev/drover/hack/lab/supervisor"
)

// The services of a node.
const (
	Containerd = "containerd"
	Kubelet    = "kubelet"
	KubeProxy  = "kube-proxy"
	Agent      = "drover-agent"
	KubeRouter = "kube-router"
	// Disks runs on the control plane too.
	Disks = "lab-disks"
	// Flannel runs only with CNIFlannel.
	Flannel = "flanneld"
)

// The services of the control plane.
const (
	Etcd              = "etcd"
	APIServer         = "kube-apiserver"
	ControllerManager = "kube-controller-manager"
	Scheduler         = "kube-scheduler"
	CoreDNS           = "coredns"
)

// Services controls the services of a machine. The methods are those of supervisor.Client, but on a virtual
// machine the delays are the units'.
type Services interface {
	Apply(spec supervisor.Spec) error
	Start(name string) error
	Stop(name string) error
	Kill(name string) error
	Status(name string) (supervisor.Status, error)
}

// Machine is a node or the control plane.
type Machine struct {
	Name string
	// IPs are the machine's addresses, IPv4 first.
	IPs []netip.Addr
	// PodCIDRs are the ranges of a node's pods, IPv4 first.
	PodCIDRs []netip.Prefix
	// Services starts, stops and kills the machine's services, and tells their pids.
	Services Services
	// Chassis is set for a virtual machine, and is the machine in namespaces that runs its QEMU.
	Chassis *Machine

	initPID int
	session []string
}

func attach(state State, name string, index int) (*Machine, error) {
	services := supervisor.Client(filepath.Join(StateDir, name, supervisor.Socket))
	m := &Machine{
		Name:     name,
		Services: services,
		session:  cgroup.Below(state.Cgroups, filepath.Join(name, machine.SessionCgroup)),
	}
	for _, family := range state.Families() {
		m.IPs = append(m.IPs, family.machineIP(index))
		if index > 0 {
			m.PodCIDRs = append(m.PodCIDRs, family.podCIDR(index))
		}
	}
	var err error
	m.initPID, err = services.PID()
	return m, err
}

// Path returns a name by which the caller can open a file of the machine. It must cross no absolute symbolic link.
// A virtual machine's files have none: use Install or Run.
func (m *Machine) Path(name string) string {
	return filepath.Join(m.proc(), "root", name)
}

// NetNS returns the path of the machine's network namespace. A virtual machine's has none.
func (m *Machine) NetNS() string {
	return filepath.Join(m.proc(), "ns/net")
}

// proc returns the folder of the machine's first process. For a virtual machine it is a name that says why it
// cannot be opened.
func (m *Machine) proc() string {
	if m.Chassis != nil {
		return "/proc/" + m.Name + " is a virtual machine"
	}
	return filepath.Join("/proc", strconv.Itoa(m.initPID))
}

// LogPath returns the file, on the host, that has a service's output from all its runs.
func (m *Machine) LogPath(service string) string {
	return filepath.Join(StateDir, m.Name, supervisor.LogDir, service+".log")
}

// InNetwork calls do in the machine's network namespace. Goroutines that do starts are outside it.
// It fails on a virtual machine.
func (m *Machine) InNetwork(do func() error) error {
	return ns.WithNetNSPath(m.NetNS(), func(ns.NetNS) error { return do() })
}

// DialContext dials an IP address and port from the machine. From a node, ClusterIPs work.
func (m *Machine) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	// A name would be looked up by another goroutine, in the host's network.
	if _, err := netip.ParseAddrPort(address); err != nil {
		return nil, fmt.Errorf("the lab has no DNS, so %q must be an IP address and port: %w", address, err)
	}
	if m.Chassis != nil {
		return m.guest().DialContext(ctx, network, address)
	}
	err = m.InNetwork(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Command returns a command that runs as root in all the machine's namespaces. When ctx ends, its
// process group is killed.
func (m *Machine) Command(ctx context.Context, name string, args ...string) *exec.Cmd {
	if m.Chassis != nil {
		return m.Chassis.Command(ctx, qemu.GuestProgram, append([]string{"exec", name}, args...)...)
	}
	enter := []string{"nsenter", "--target", strconv.Itoa(m.initPID),
		"--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup", "--", name}
	line := cgroup.Command(m.session, slices.Concat(enter, args)...)
	cmd := exec.CommandContext(ctx, line[0], line[1:]...)
	cmd.Env = []string{supervisor.Path, "HOME=/root", "PODMAN_IGNORE_CGROUPSV1_WARNING=1"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

// Run runs a command on the machine and returns its standard output.
func (m *Machine) Run(ctx context.Context, name string, args ...string) (string, error) {
	output, err := Output(m.Command(ctx, name, args...))
	if err != nil {
		return output, fmt.Errorf("%s on %s: %w", name, m.Name, err)
	}
	return output, nil
}

// Output runs cmd and returns its standard output. An error carries its standard error.
func Output(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("%w: %s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(output), err
}

// StoreDir is the snapshot store, which each machine that is not virtual has at machine.SharedDir.
const StoreDir = StateDir + "/store"
