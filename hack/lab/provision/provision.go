// Package provision starts, updates and removes the lab.
package provision

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cgroup"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/machine"
)

// Options say what Up makes.
type Options struct {
	// Checkout is the source tree whose bin and deploy folders are installed.
	Checkout string
	// Artifacts, if set, is a folder that `make dist` wrote, which is installed in place of the checkout's programs.
	Artifacts string
	// Versions are for a new lab. A running one cannot change them.
	Versions cache.Versions
	// ProxyMode is nftables or iptables. If empty, a running lab keeps its mode and a new one gets nftables.
	ProxyMode string
	// CNI is for a new lab. If empty, the nodes route to each other's pods.
	CNI cluster.CNI
	// NoDrover leaves Drover out, or as it is.
	NoDrover bool
	// VM makes the nodes virtual machines. A running lab cannot change this.
	VM bool
	// CPUs has new CPU models for virtual machines, by node.
	CPUs map[string]string
	// CPUCounts has the numbers of CPUs that are not the default, by node.
	CPUCounts map[string]int
}

// Up starts the lab, or brings a running one up to date, and returns when it is ready.
// After a failure the lab is left as it is, for its logs.
func Up(ctx context.Context, options Options) error {
	if mode := options.ProxyMode; mode != "" && mode != "nftables" && mode != "iptables" {
		return fmt.Errorf("the proxy mode is nftables or iptables, not %q", mode)
	}
	if err := cmp.Or(checkCPUs(options), checkCNI(options)); err != nil {
		return err
	}
	if err := checkVersions(options.Versions); err != nil {
		return err
	}
	held, err := lock()
	if err != nil {
		return err
	}
	defer held.Close()

	lab, err := cluster.Open()
	if errors.Is(err, cluster.ErrDown) {
		lab, err = create(ctx, options)
	} else if err == nil {
		err = resume(ctx, lab, options)
	}
	if err != nil {
		return err
	}
	lab.Booted, lab.Checkout = true, options.Checkout
	lab.ProxyMode = cmp.Or(options.ProxyMode, lab.ProxyMode, "nftables")
	if err := save(lab.State); err != nil {
		return err
	}
	api, err := newAPI(lab)
	if err != nil {
		return err
	}
	if err := startKubernetes(ctx, lab, api); err != nil {
		return err
	}
	if err := startAddons(ctx, lab, api); err != nil {
		return err
	}
	if !options.NoDrover {
		artifacts := options.Artifacts
		if artifacts == "" {
			if artifacts, err = packCheckout(ctx, lab); err != nil {
				return err
			}
		}
		if err := installDrover(ctx, lab, api, artifacts); err != nil {
			return err
		}
	}
	return onNodes(ctx, lab, func(ctx context.Context, node *cluster.Machine) error { return node.Sync(ctx) })
}

// Down removes all of the lab but its cache, in whatever state it is.
func Down(ctx context.Context) error {
	held, err := lock()
	if err != nil {
		return err
	}
	defer held.Close()
	return remove(ctx)
}

// create boots the machines and gives them a network and credentials.
func create(ctx context.Context, options Options) (*cluster.Lab, error) {
	if err := remove(ctx); err != nil {
		return nil, err
	}
	if err := cgroup.Claim(ctx); err != nil {
		return nil, err
	}
	hierarchies, err := checkHost()
	if err != nil {
		return nil, err
	}
	state := cluster.State{Version: cluster.StateVersion, DualStack: kernelHasIPv6(), Versions: options.Versions, CNI: options.CNI}
	if state.Parts, err = options.Versions.Fetch(ctx); err != nil {
		return nil, err
	}
	if options.CNI == cluster.CNIFlannel {
		if _, err := cache.Flannel(ctx); err != nil {
			return nil, err
		}
	}
	if options.VM {
		if state.VM, err = fetchVM(ctx, state.Parts); err != nil {
			return nil, err
		}
	}
	for _, h := range hierarchies {
		state.Cgroups = append(state.Cgroups, filepath.Join(h.Mountpoint, h.Parent, "drover-lab"))
	}
	if err := save(state); err != nil {
		return nil, err
	}
	log.Print("booting the machines")
	if err := boot(ctx, state); err != nil {
		return nil, err
	}
	lab, err := cluster.Attach(state)
	if err != nil {
		return nil, err
	}
	if err := connect(lab); err != nil {
		return nil, err
	}
	if options.VM {
		for _, node := range lab.Nodes {
			if err := equipChassis(ctx, options.Checkout, node.Chassis); err != nil {
				return nil, err
			}
		}
		if err := startVMs(ctx, lab, options); err != nil {
			return nil, err
		}
	}
	return lab, issueCredentials(ctx, lab)
}

// resume takes up a running lab, and powers on what is off.
func resume(ctx context.Context, lab *cluster.Lab, options Options) error {
	have, want := lab.Versions, options.Versions
	have.Kubernetes = cmp.Or(have.Kubernetes, cache.DefaultKubernetes)
	if cmp.Or(want.Kubernetes, have.Kubernetes) != have.Kubernetes || cmp.Or(want.Containerd, have.Containerd) != have.Containerd {
		return errors.New("the lab is up with other versions: run `lab down` first")
	}
	if cmp.Or(options.CNI, lab.CNI) != lab.CNI {
		return errors.New("the lab is up with another CNI: run `lab down` first")
	}
	if err := checkMode(lab, options); err != nil || !options.VM {
		return err
	}
	return startVMs(ctx, lab, options)
}

func boot(ctx context.Context, state cluster.State) error {
	if err := cgroup.Create(state.Cgroups); err != nil {
		return err
	}
	if err := cgroup.Delegate(state.Cgroups); err != nil {
		return err
	}
	if err := os.MkdirAll(cluster.StoreDir, 0o700); err != nil {
		return err
	}
	for index, name := range cluster.MachineNames() {
		m := machine.Machine{
			Dir:        filepath.Join(cluster.StateDir, name),
			Root:       state.Parts.NodeRoot,
			Kubernetes: state.Parts.Kubernetes,
			Shared:     cluster.StoreDir,
		}
		if state.VM != nil && index > 0 {
			m.Root, m.Shared = state.VM.Parts.QEMURoot, state.VM.Parts.Guest
		}
		if err := m.Boot(ctx, cgroup.Below(state.Cgroups, name)); err != nil {
			return err
		}
	}
	return nil
}

func remove(ctx context.Context) error {
	state, err := cluster.ReadState()
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := cgroup.Remove(ctx, state.Cgroups); err != nil {
		return err
	}
	return errors.Join(cgroup.Unclaim(ctx), os.RemoveAll(cluster.StateDir))
}

var release = regexp.MustCompile(`^(\d+\.\d+\.\d+)?$`)

func checkVersions(versions cache.Versions) error {
	for flag, version := range map[string]string{"--kubernetes": versions.Kubernetes, "--containerd": versions.Containerd} {
		if !release.MatchString(version) {
			return fmt.Errorf("%s takes MAJOR.MINOR.PATCH, not %q", flag, version)
		}
	}
	return nil
}

func checkHost() ([]cgroup.Hierarchy, error) {
	for _, program := range []string{"nsenter", "unshare"} {
		if _, err := exec.LookPath(program); err != nil {
			return nil, fmt.Errorf("the lab needs the package util-linux: %w", err)
		}
	}
	// Without it, a Service's replies between two pods of one node would skip the reverse NAT.
	if _, err := os.Stat("/proc/sys/net/bridge/bridge-nf-call-iptables"); err != nil {
		return nil, fmt.Errorf("the lab needs bridge netfilter: run `modprobe br_netfilter`: %w", err)
	}
	hierarchies, err := cgroup.Hierarchies()
	if err != nil {
		return nil, err
	}
	return hierarchies, cgroup.CheckHost(hierarchies)
}

func save(state cluster.State) error {
	content, err := json.MarshalIndent(state, "", "  ")
	if err != nil {
		return err
	}
	if err := os.MkdirAll(cluster.StateDir, 0o700); err != nil {
		return err
	}
	return renameio.WriteFile(cluster.StateFile, content, 0o600)
}

// lock waits until no other Up or Down runs, and keeps them out until the file is closed.
func lock() (*os.File, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the lab needs root")
	}
	file, err := os.Create("/run/drover-lab.lock")
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
