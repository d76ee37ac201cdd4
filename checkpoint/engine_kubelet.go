package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/pkg/namespaces"

	"drover.dev/drover/checkpoint/carry"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/state"
	"drover.dev/drover/internal/errclass"
)

// KubeletEngine captures containers on the stock runtime, through the kubelet
// checkpoint API. All their memory moves inside the pause.
type KubeletEngine struct {
	// Checkpoint calls the API, and returns the path of the archive.
	Checkpoint func(ctx context.Context, namespace, pod, container string) (string, error)
	// ArchiveDir is where the kubelet writes archives.
	ArchiveDir string
	// CRIUConfig is the file from which runc takes CRIU options.
	CRIUConfig string
}

// MissingOptions lists the CRIU options that the node's configuration lacks. The
// API has no way to pass them.
func (e KubeletEngine) MissingOptions() ([]string, error) {
	text, err := os.ReadFile(e.CRIUConfig)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if strings.ContainsAny(string(text), "\r\uFEFF") {
		return nil, errclass.NeedsDroverRuntime.Errorf("%s on the node has Windows line ends or a byte order mark, which CRIU cannot read", e.CRIUConfig)
	}
	missing := criu.DumpOptions()
	for line := range strings.Lines(string(text)) {
		line, _, _ = strings.Cut(line, "#")
		option := strings.Join(strings.Fields(line), " ")
		missing = slices.DeleteFunc(missing, func(wanted string) bool { return wanted == option })
	}
	return missing, nil
}

// Open implements Engine.
func (e KubeletEngine) Open(pod Pod, c Container, dir criu.Dir) ContainerCapture {
	return &kubeletCapture{engine: e, pod: pod, container: c, dir: dir}
}

// Thaw implements Engine.
func (e KubeletEngine) Thaw(ctx context.Context, pod Pod, c Container, dir criu.Dir) error {
	if cgroup, err := c.Cgroup(); !proc.Gone(err) {
		// The shim takes this call only after a checkpoint that it has begun.
		err := withTask(ctx, c, func(ctx context.Context, tasks taskapi.TTRPCTaskService) error {
			state, err := tasks.State(ctx, &taskapi.StateRequest{ID: c.Bundle.ID()})
			if err == nil && state.Status == task.Status_PAUSED {
				undone := carry.Undo(ctx, cgroup, dir)
				_, err = tasks.Resume(ctx, &taskapi.ResumeRequest{ID: c.Bundle.ID()})
				err = errors.Join(undone, err)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return e.removeArchives(pod, c, dir)
}

// removeArchives removes the container's archives that are newer than dir. That
// covers one whose name never reached the caller, and spares a user's older ones.
func (e KubeletEngine) removeArchives(pod Pod, c Container, dir criu.Dir) error {
	began, err := os.Stat(string(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	archives, err := filepath.Glob(filepath.Join(e.ArchiveDir, fmt.Sprintf("checkpoint-%s_%s-%s-????-??-??T*.tar", pod.Name, pod.Namespace, c.Name)))
	for _, archive := range archives {
		if info, statErr := os.Stat(archive); statErr == nil && !info.ModTime().Before(began.ModTime()) {
			err = errors.Join(err, os.Remove(archive))
		}
	}
	return err
}

func withTask(ctx context.Context, c Container, do func(context.Context, taskapi.TTRPCTaskService) error) error {
	client, err := c.Bundle.DialShim(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = client.Close() }()
	return do(namespaces.WithNamespace(ctx, c.Bundle.Namespace()), taskapi.NewTTRPCTaskClient(client))
}

type kubeletCapture struct {
	engine    KubeletEngine
	pod       Pod
	container Container
	dir       criu.Dir
}

func (*kubeletCapture) Precopy(context.Context, state.Sink) error { return nil }

func (k *kubeletCapture) Prepare(context.Context) error {
	spec, err := k.container.Bundle.Spec()
	if err != nil {
		return err
	}
	if _, err := criu.ConfigOf(k.container.Bundle, spec); err != nil {
		return err
	}
	return k.dir.Create()
}

// Freeze goes through the shim, because containerd resumes a container after a
// checkpoint unless it knows it to be paused.
func (k *kubeletCapture) Freeze(ctx context.Context) error {
	return withTask(ctx, k.container, func(ctx context.Context, tasks taskapi.TTRPCTaskService) error {
		_, err := tasks.Pause(ctx, &taskapi.PauseRequest{ID: k.container.Bundle.ID()})
		return err
	})
}

func (k *kubeletCapture) Dump(ctx context.Context, _ proc.Tables) error {
	// Cancelling would kill runc in mid-dump.
	path, err := k.engine.Checkpoint(context.WithoutCancel(ctx), k.pod.Namespace, k.pod.Name, k.container.Name)
	if err != nil {
		return errors.Join(criu.WithLog(err, k.container.Bundle.File("criu-dump.log")), k.engine.removeArchives(k.pod, k.container, k.dir))
	}
	return os.Symlink(path, archiveLink(k.dir))
}

// archiveLink is not inside the folder, whose time tells when the dump began.
func archiveLink(dir criu.Dir) string { return string(dir) + ".archive" }

func (k *kubeletCapture) Deliver(ctx context.Context, sink state.Sink) error {
	archive, err := os.Open(archiveLink(k.dir))
	if err != nil {
		return err
	}
	defer func() { _ = archive.Close() }()
	return sink(ctx, state.Images(k.container.Name), func(w io.Writer) error { return state.WriteArchivedImages(w, archive, k.dir.Images()) })
}

func (*kubeletCapture) Settle() error { return nil }

func (*kubeletCapture) Close() {}

// RemoveArchives ends a capture in dir that is not thawed. Until then the kubelet's archives are kept for Redeliver.
func RemoveArchives(pod Pod, dir string) (err error) {
	for _, c := range pod.Containers {
		if archive, unread := os.Readlink(archiveLink(containerDir(dir, c.Name))); unread == nil {
			err = errors.Join(err, os.RemoveAll(archive))
		}
	}
	return err
}
