package selftest

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/proc/freezer"
)

// container runs Subject under runc, in a bundle laid out like containerd's.
type container struct {
	checkpoint.Container
	runtime       bundle.Runtime
	stdin, stdout *os.File
}

func (p *pod) newContainer(name string) (*container, error) {
	id := "drover-self-test-" + filepath.Base(p.dir) + "-" + name
	c := &container{Container: checkpoint.Container{Name: name, Bundle: bundle.Bundle(filepath.Join(p.dir, id))}}
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	spec := specs.Spec{
		Version: specs.Version,
		Root:    &specs.Root{Path: "rootfs"},
		Process: &specs.Process{Args: []string{"/subject", SubjectCommand}, Cwd: "/"},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs"},
			{Destination: "/dev/pts", Type: "devpts", Source: "devpts", Options: []string{"newinstance"}},
			{Destination: volume, Type: "bind", Source: p.trees[volume].Root, Options: []string{"bind"}},
			{Destination: "/subject", Type: "bind", Source: program, Options: []string{"bind", "ro"}},
		},
		Linux: &specs.Linux{CgroupsPath: "/" + id, MaskedPaths: []string{masked}, Namespaces: []specs.LinuxNamespace{
			{Type: specs.PIDNamespace}, {Type: specs.MountNamespace},
			{Type: specs.NetworkNamespace, Path: linkTo(p.network)}, {Type: specs.IPCNamespace, Path: linkTo(p.ipc)},
		}},
	}
	if freezer.Unified() {
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.CgroupNamespace})
	}
	err = errors.Join(
		os.MkdirAll(c.Bundle.Rootfs(), 0o700),
		writeJSON(c.Bundle.File("config.json"), spec),
		writeJSON(c.Bundle.File("options.json"), bundle.Runtime{Root: filepath.Join(p.dir, "runc")}),
		criu.Adopt(c.Bundle),
	)
	if err != nil {
		return nil, err
	}
	c.runtime, err = c.Bundle.Runtime()
	return c, err
}

func writeJSON[T any](path string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}

// start runs `runc run` or `runc restore`.
func (c *container) start(ctx context.Context, command ...string) error {
	stdin, toStdin, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = stdin.Close() }()
	c.stdin = toStdin
	fromStdout, stdout, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = stdout.Close() }()
	c.stdout = fromStdout

	runc := c.runc(ctx, append(command, "--detach", "--bundle", string(c.Bundle), "--pid-file", c.Bundle.File("init.pid"), c.Bundle.ID())...)
	runc.Stdin, runc.Stdout, runc.Stderr = stdin, stdout, stdout
	if err := runc.Run(); err != nil {
		log, _ := os.ReadFile(c.Bundle.File("runc.log"))
		return fmt.Errorf("runc %s: %w: %s", command[0], err, log)
	}
	return nil
}

// ask fails if the subject gives no checksum.
func (c *container) ask(ctx context.Context, line command) (string, error) {
	deadline, _ := ctx.Deadline()
	if err := c.stdout.SetReadDeadline(deadline); err != nil {
		return "", err
	}
	if _, err := c.stdin.WriteString(string(line) + "\n"); err != nil {
		return "", err
	}
	answer, err := bufio.NewReader(c.stdout).ReadString('\n')
	if err != nil {
		return "", fmt.Errorf("the test program does not answer: %w", err)
	} else if !strings.HasPrefix(answer, checksumIs) {
		return "", fmt.Errorf("the test program says %q", strings.TrimSpace(answer))
	}
	return answer, nil
}

// remove also removes a container of this name that an earlier run left.
func (c *container) remove(ctx context.Context) error {
	_, _ = c.stdin.Close(), c.stdout.Close()
	if output, err := c.runc(context.WithoutCancel(ctx), "delete", "--force", c.Bundle.ID()).CombinedOutput(); err != nil {
		return fmt.Errorf("runc delete: %w: %s", err, output)
	}
	return nil
}

func (c *container) runc(ctx context.Context, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, c.runtime.Binary, append([]string{"--root", c.runtime.Root, "--log", c.Bundle.File("runc.log")}, args...)...)
}
