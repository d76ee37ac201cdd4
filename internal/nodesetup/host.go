// Package nodesetup installs Drover on the node that it runs on, removes it, and finds what is wrong with it.
package nodesetup

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"drover.dev/drover/internal/settings"
	"drover.dev/drover/kubelet-plugin/node"
)

const (
	defaultContainerdConfig = "/etc/containerd/config.toml"
	rancherSocket           = "/run/k3s/containerd/containerd.sock"
	rancherDir              = "/var/lib/rancher"
)

// Survey returns the agent's settings that the node's kubelet and containerd imply.
func Survey() ([]settings.Setting, error) {
	var found []settings.Setting
	add := func(name, value string) {
		if value != "" {
			found = append(found, settings.Setting{Name: name, Value: value})
		}
	}
	// k3s has its kubelet built in, with no command line to read.
	if dir := rancherHome(); dir != "" {
		add("kubeconfig", dir+"/agent/kubelet.kubeconfig")
		add("containerd-socket", rancherSocket)
		add("containerd-state", filepath.Dir(rancherSocket))
		add("runc-dir", firstExisting(dir+"/data/current/bin", dir+"/bin"))
	}
	processes, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	for _, process := range processes {
		if name, _ := process.Comm(); name != "kubelet" || !sharesNetwork(process.PID) {
			continue
		}
		args, _ := process.CmdLine() // It may have ended.
		add("kubeconfig", flagValue(args, "--kubeconfig"))
		add("kubelet-root", flagValue(args, "--root-dir"))
		add("containerd-socket", strings.TrimPrefix(flagValue(args, "--container-runtime-endpoint"), "unix://"))
	}
	return found, nil
}

// sharesNetwork tells the node's own kubelet from one that runs in a pod.
func sharesNetwork(pid int) bool {
	own, _ := os.Readlink("/proc/self/ns/net")
	other, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", pid))
	return own == other
}

// rancherHome returns the data folder of k3s or RKE2, if one of them runs containerd here.
func rancherHome() string {
	if firstExisting(rancherSocket) == "" {
		return ""
	}
	return strings.TrimSuffix(firstExisting(rancherDir+"/k3s/agent", rancherDir+"/rke2/agent"), "/agent")
}

func firstExisting(paths ...string) string {
	for _, name := range paths {
		if _, err := os.Stat(name); err == nil {
			return name
		}
	}
	return ""
}

// flagValue returns the last value that a command line gives to any of the flags.
func flagValue(args []string, flags ...string) (value string) {
	for i, arg := range args {
		if flag, joined, ok := strings.Cut(arg, "="); ok && slices.Contains(flags, flag) {
			value = joined
		} else if slices.Contains(flags, arg) && i+1 < len(args) {
			value = args[i+1]
		}
	}
	return value
}

// serverOf returns the command line of the process that listens on a socket, and the systemd service that it is in.
func serverOf(socket string) (args []string, unit string, err error) {
	pid, err := node.ListenerPid(socket)
	if err != nil {
		return nil, "", err
	}
	process, err := procfs.NewProc(pid)
	if err != nil {
		return nil, "", err
	}
	cgroups, err := process.Cgroups()
	if err != nil {
		return nil, "", err
	}
	for _, cgroup := range cgroups {
		if name := path.Base(cgroup.Path); strings.HasSuffix(name, ".service") {
			unit = name
		}
	}
	args, err = process.CmdLine()
	return args, unit, err
}

func systemctl(ctx context.Context, args ...string) (string, error) {
	var stderr bytes.Buffer
	command := exec.CommandContext(ctx, "systemctl", args...)
	command.Stderr = &stderr
	output, err := command.Output()
	if err != nil {
		err = fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, bytes.TrimSpace(append(output, stderr.Bytes()...)))
	}
	return strings.TrimSpace(string(output)), err
}

// awaitStart asks a service until it answers, or else returns its last error.
func awaitStart[T any](ctx context.Context, patience time.Duration, ask func(context.Context) (T, error)) (answer T, err error) {
	_ = wait.PollUntilContextTimeout(ctx, pollInterval, patience, true, func(ctx context.Context) (bool, error) {
		answer, err = ask(ctx)
		return err == nil, nil
	})
	return answer, err
}

// EnterHost makes the node's root this process's own. It is for a privileged pod that shares the node's processes.
func EnterHost() error {
	if err := unix.Chroot("/proc/1/root"); err != nil {
		return fmt.Errorf("enter the node's root, which needs a privileged container with hostPID: %w", err)
	}
	return os.Chdir("/")
}
