package nodesetup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/version"

	"drover.dev/drover/internal/doctor"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/internal/nodesetup/containerdconf"
	"drover.dev/drover/network/trial"
)

var (
	oldestKernel = version.MajorMinor(5, 13)
	// flatSnapshotters give a container no upper folder of an overlay, in which Drover finds the files that it wrote.
	flatSnapshotters = []string{"native", "btrfs", "zfs", "devmapper", "blockfile", "fuse-overlayfs"}
)

// examineFitness checks all that a node must have before Drover is installed. It reports whether containerd answered.
func (n Node) examineFitness(ctx context.Context, report *doctor.Report, last receipt) (d daemon, now facts, answers bool) {
	kernel, err := checkKernel()
	report.Check("Kernel", err, kernel, fmt.Sprintf("Boot Linux %s or newer, with CONFIG_USERFAULTFD.", oldestKernel))
	report.Check("Network", trial.Run(ctx), "the kernel can hold and carry connections", "Load the modules for those options, or boot a kernel that has them.")
	runc, err := exec.LookPath("runc")
	report.Check("runc", err, runc, "Install runc, or name its folder with `drover-agent install --runc-dir DIR`.")
	report.Check("Programs", checkRoot(layout.Root), layout.Root, "Mount a disk there that can be written to and run from.")

	d = n.containerd(last)
	now, err = d.ask(ctx)
	if !report.Check("containerd", err, now.version,
		fmt.Sprintf("Run containerd %s or newer, and name its socket with `drover-agent install --containerd-socket PATH`.", oldestContainerd)) {
		return d, now, false
	}
	if slices.Contains(flatSnapshotters, now.snapshotter) {
		report.Fail("Snapshotter", "containerd uses "+now.snapshotter+", from which no container's files can be moved", "Give containerd the snapshotter overlayfs.")
	}
	if !report.Check("Service", d.locate(ctx), "containerd can be restarted under its pods", "Run containerd in a systemd service with KillMode=process.") {
		return d, now, true
	}
	_, err = containerdconf.Read(d.Config)
	report.Check("Configuration", err, d.Config, "Correct that line.")
	var errs []error
	for _, file := range []string{d.Config, receiptFile, agentUnitFile, runcConfig} {
		errs = append(errs, requireMount(filepath.Dir(file), unix.ST_RDONLY))
	}
	report.Check("Folders", cmp.Or(errs...), "those for settings can be written to", "Make it writable. It need not outlast a boot if the chart's installer runs here.")
	return d, now, true
}

func checkKernel() (release string, err error) {
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return "", err
	}
	release = unix.ByteSliceToString(name.Release[:])
	if have, err := version.ParseGeneric(release); err == nil && have.LessThan(oldestKernel) {
		return release, errors.New(release + " is too old")
	}
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC, 0, 0)
	if errno != 0 {
		return release, fmt.Errorf("userfaultfd: %w", errno)
	}
	_ = unix.Close(int(fd))
	return release, nil
}
