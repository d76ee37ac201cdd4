package provision

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/cluster"
	"drover.dev/drover/hack/lab/guest"
	"drover.dev/drover/hack/lab/qemu"
)

// defaultCPUs have no AVX, which is slow to emulate, and run under KVM on any host. node3 is the older one: it lacks
// AES and PCLMULQDQ.
var defaultCPUs = map[string]string{"node1": "Westmere,+xsave", "node2": "Westmere,+xsave", "node3": "Nehalem,+xsave"}

// networkScript is what lab-network.service gives to `ip -batch` at each boot.
const networkScript = "/etc/lab/network"

func checkCPUs(options Options) error {
	if len(options.CPUs)+len(options.CPUCounts) > 0 && !options.VM {
		return errors.New("only virtual machines have CPUs of their own: add --vm")
	}
	for node, model := range options.CPUs {
		if _, known := defaultCPUs[node]; !known || model == "" {
			return fmt.Errorf("a CPU model is NODE=MODEL, for one of %s, not %q",
				strings.Join(slices.Sorted(maps.Keys(defaultCPUs)), ", "), node+"="+model)
		}
	}
	for node, count := range options.CPUCounts {
		if _, known := defaultCPUs[node]; !known || count < 1 {
			return fmt.Errorf("the lab has no node %q that could have %d CPUs", node, count)
		}
	}
	return nil
}

func checkMode(lab *cluster.Lab, options Options) error {
	switch {
	case lab.VM != nil && !options.VM:
		return errors.New("the lab is up with virtual machines: add --vm, or run `lab down` first")
	case lab.VM == nil && options.VM:
		return errors.New("the lab is up without virtual machines: run `lab down` first")
	}
	return nil
}

func fetchVM(ctx context.Context, parts cache.Parts) (*cluster.VMState, error) {
	files, err := qemu.DiskFiles()
	if err != nil {
		return nil, err
	}
	state := &cluster.VMState{KVM: qemu.HasKVM(), CPUs: maps.Clone(defaultCPUs)}
	state.Parts, err = cache.FetchVM(ctx, parts, files, baseImages(&cluster.Lab{State: cluster.State{Parts: parts}}))
	return state, err
}

// equipChassis gives a new chassis what its QEMU needs.
func equipChassis(ctx context.Context, checkout string, chassis *cluster.Machine) error {
	program, err := os.ReadFile(filepath.Join(checkout, "bin/lab-guest"))
	if err != nil {
		return fmt.Errorf("%w (run `make build`)", err)
	}
	if err := chassis.Install(ctx, qemu.GuestProgram, program, 0o755); err != nil {
		return err
	}
	if _, err := chassis.Run(ctx, "qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", qemu.BaseDisk, qemu.Disk); err != nil {
		return err
	}
	if err := chassis.InNetwork(addTaps); err != nil {
		return fmt.Errorf("the lab's virtual machines need a kernel with tap links: %w", err)
	}
	return nil
}

// addTaps runs in the network namespace of a chassis, and bridges its uplink to the machine.
func addTaps() error {
	attrs := func(name string, master int) netlink.LinkAttrs {
		link := netlink.NewLinkAttrs()
		link.Name, link.MasterIndex = name, master
		return link
	}
	bridge := &netlink.Bridge{LinkAttrs: attrs("bridge", 0)}
	if err := netlink.LinkAdd(bridge); err != nil {
		return err
	}
	veth, err := netlink.LinkByName(uplink)
	if err != nil {
		return err
	}
	// Without it, a dial to a machine that is off would never hear that it is unreachable.
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	clusterTap := &netlink.Tuntap{LinkAttrs: attrs(qemu.ClusterTap, bridge.Index), Mode: netlink.TUNTAP_MODE_TAP}
	privateTap := &netlink.Tuntap{LinkAttrs: attrs(qemu.PrivateTap, 0), Mode: netlink.TUNTAP_MODE_TAP}
	errs := []error{
		netlink.LinkSetMaster(veth, bridge),
		netlink.LinkAdd(clusterTap),
		netlink.LinkAdd(privateTap),
		netlink.AddrAdd(privateTap, &netlink.Addr{IPNet: ipNet(guest.HostAddress)}),
	}
	for _, link := range []netlink.Link{loopback, bridge, veth, clusterTap, privateTap} {
		errs = append(errs, netlink.LinkSetUp(link))
	}
	return errors.Join(errs...)
}

// startVMs returns when every node runs, with its CPUs and its network. Other CPUs mean a power cycle.
func startVMs(ctx context.Context, lab *cluster.Lab, options Options) error {
	if !lab.VM.KVM {
		log.Print("this host has no KVM, so the virtual machines are emulated, and slow")
	}
	err := onNodes(ctx, lab, func(ctx context.Context, node *cluster.Machine) error {
		address := node.IPs[0].As4()
		err := node.Chassis.Services.Apply(qemu.Machine{
			Hostname: node.Name,
			MAC:      net.HardwareAddr{0x02, 0, address[0], address[1], address[2], address[3]},
			CPU:      cmp.Or(options.CPUs[node.Name], lab.VM.CPUs[node.Name]),
			CPUCount: options.CPUCounts[node.Name],
			KVM:      lab.VM.KVM,
			Logs:     []string{cluster.Containerd, cluster.Kubelet, cluster.KubeProxy, cluster.Agent},
		}.Spec())
		if err != nil {
			return err
		}
		booting, cancel := context.WithTimeout(ctx, patience(lab))
		defer cancel()
		if err := node.PowerOn(booting); err != nil {
			return fmt.Errorf("%w%s", err, logTail(node.LogPath(qemu.Service)))
		}
		if err := node.Install(ctx, networkScript, networkCommands(lab, node), 0o644); err != nil {
			return err
		}
		return node.Services.Start("lab-network")
	})
	if err == nil {
		maps.Copy(lab.VM.CPUs, options.CPUs)
	}
	return err
}

// networkCommands does for a virtual machine what configureNetwork does for the others.
func networkCommands(lab *cluster.Lab, node *cluster.Machine) []byte {
	commands := fmt.Appendf(nil, "link set %s up\n", uplink)
	for i, family := range lab.Families() {
		commands = fmt.Appendf(commands, "address add %s dev %s\n", netip.PrefixFrom(node.IPs[i], family.Machines.Bits()), uplink)
		for _, r := range routes(lab, node, i) {
			commands = fmt.Appendf(commands, "route add %s via %s\n", r.to, r.via)
		}
	}
	return commands
}
