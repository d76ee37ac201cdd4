// Package qemu describes a node that is a virtual machine.
//
// Its QEMU is a service of an ordinary lab machine, the chassis, and so ends with the lab like any other process.
package qemu

import (
	"cmp"
	"embed"
	"fmt"
	"io/fs"
	"net"
	"os"
	"regexp"
	"strings"

	"drover.dev/drover/hack/lab/cache"
	"drover.dev/drover/hack/lab/machine"
	"drover.dev/drover/hack/lab/supervisor"
)

// Service is QEMU's name on the chassis. Its log is also the machine's console.
const Service = "qemu"

// What a chassis must have before QEMU starts.
const (
	// Disk is a copy-on-write overlay of BaseDisk.
	Disk     = "/var/lib/disk.qcow2"
	BaseDisk = machine.SharedDir + "/" + cache.VMDisk
	// GuestProgram is lab-guest. The machine gets it as a disk, since it changes more often than BaseDisk.
	GuestProgram = "/var/lib/lab-guest"
	// ClusterTap and PrivateTap become the machine's eth0 and eth1.
	ClusterTap = "cluster"
	PrivateTap = "private"
)

//go:embed all:disk
var disk embed.FS

// DiskFiles are the lab's own files on BaseDisk.
func DiskFiles() (fs.FS, error) { return fs.Sub(disk, "disk") }

var hardwareVirtualization = regexp.MustCompile(`(?m)^flags\s*:.* (vmx|svm)\b`)

// HasKVM reports whether this host can run a stock kernel under KVM. A /dev/kvm without the CPU's support is a
// paravirtual one, which needs a guest kernel made for it.
func HasKVM() bool {
	_, err := os.Stat("/dev/kvm")
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	return err == nil && hardwareVirtualization.Match(cpus)
}

// Machine is one virtual machine.
type Machine struct {
	Hostname string
	MAC      net.HardwareAddr
	// CPU is a value of QEMU's -cpu option.
	CPU string
	// CPUCount is 0 for the default.
	CPUCount int
	KVM      bool
	// Logs are the services whose logs are copied to the chassis.
	Logs []string
}

// Spec returns the service that runs the machine.
func (m Machine) Spec() supervisor.Spec {
	// One emulated CPU needs no atomic operations or barriers, and does the most work for the host's time.
	accelerator, cpus := "tcg", 1
	kernel := []string{
		"root=/dev/nvme0n1", "rw", "rootwait", "init=/usr/lib/systemd/systemd", "console=ttyS0", "quiet",
		"TERM=dumb", "systemd.hostname=" + m.Hostname,
	}
	if m.KVM {
		accelerator, cpus = "kvm", 2
	} else {
		// A busy host makes the timers look broken, and hardening only costs time here.
		kernel = append(kernel, "tsc=reliable", "no_timer_check", "nowatchdog", "mitigations=off", "init_on_alloc=0", "cryptomgr.notests")
		// Go sleeps for microseconds at a time, and each wake-up costs an emulated machine more than it gains.
		kernel = append(kernel, "highres=off", "preempt=none")
	}
	command := []string{
		"qemu-system-x86_64", "-nodefaults", "-no-user-config", "-display", "none", "-serial", "stdio",
		"-machine", "q35,sata=off,smbus=off", "-accel", accelerator, "-cpu", m.CPU, "-smp", fmt.Sprint(cmp.Or(m.CPUCount, cpus)), "-m", "3G",
		"-kernel", machine.SharedDir + "/" + cache.VMKernel, "-append", strings.Join(kernel, " "),
		// The kernel has NVMe built in, and so needs no initrd. A write that the machine has made survives the end
		// of QEMU, though not of the host.
		"-drive", "id=root,if=none,format=qcow2,cache=unsafe,file=" + Disk, "-device", "nvme,drive=root,serial=root",
		"-drive", "if=virtio,format=raw,readonly=on,file=" + GuestProgram,
		"-netdev", "tap,id=cluster,script=no,downscript=no,ifname=" + ClusterTap,
		"-device", "virtio-net-pci,netdev=cluster,romfile=,mac=" + m.MAC.String(),
		"-netdev", "tap,id=private,script=no,downscript=no,ifname=" + PrivateTap,
		"-device", "virtio-net-pci,netdev=private,romfile=",
		"-device", "virtio-rng-pci",
		"-device", "virtio-serial-pci",
	}
	for _, service := range m.Logs {
		command = append(command,
			"-chardev", fmt.Sprintf("file,id=%s,append=on,path=%s/%[1]s.log", service, supervisor.LogDir),
			"-device", fmt.Sprintf("virtserialport,chardev=%s,name=%[1]s", service))
	}
	return supervisor.Spec{Name: Service, Command: command}
}
