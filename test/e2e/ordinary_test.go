package e2e

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

func TestAReadOnlyHostPathMovesWhereItIsTheSame(t *testing.T) {
	Long(t)
	t.Parallel()
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		dir := "/var/tmp/" + s.Namespace
		for _, node := range Lab.Nodes {
			On(t, node, `mkdir -p "$1/certs"; cd "$1"; echo zone >localtime; echo root >certs/ca; ln -s ca certs/link`, dir)
			t.Cleanup(func() { On(t, node, `rm -r "$1"`, dir) })
		}
		On(t, Node3, `echo another >"$1/certs/ca"`, dir)
		pod := onRuntime(s.FilerPod("reader", "main"))
		for _, name := range []string{"localtime", "certs"} {
			Mount(pod, name, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: dir + "/" + name}})
			mounts := pod.Spec.Containers[0].VolumeMounts
			mounts[len(mounts)-1].ReadOnly = true
		}
		pod = s.Start(pod)
		f := s.Filers(&pod)[0]
		f.Do("open", "/certs/ca", "r")

		refused := s.FailedWith(s.Begin(Live(pod, Node3.Name)), v1alpha1.ReasonHostPath)
		assert.Contains(t, refused.Status.Message, "main at /certs has other files on node3")

		pod = s.Move(pod, Node2.Name)
		assert.Contains(t, f.Do("read", "/certs/ca"), "root")
		assert.Equal(t, "zone\nroot", f.Sh("cat /localtime /certs/link"))
	})
}

func TestAHostPathThatLeadsToTheNodeItselfIsRefused(t *testing.T) {
	t.Parallel()
	for path, why := range map[string]string{"/run/containerd/containerd.sock": "is a socket", "/sys/kernel/mm": "the node's kernel"} {
		s := NewSpace(t)
		pod := SubjectPod("subject")
		Mount(pod, "host", corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path}})
		pod.Spec.Containers[0].VolumeMounts[0].ReadOnly = true
		pod = s.Start(pod)
		assert.Contains(t, requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonHostPath).Status.Message, why)
	}
}

// kind's hook copies a file into each container's root, and mounts it over one of the kernel's.
func TestAHooksMountOfTheContainersOwnFileMoves(t *testing.T) {
	Long(t)
	t.Parallel()
	EachEngine(t, func(t *testing.T, _ v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		s := NewSpace(t)
		pod := s.Start(onRuntime(s.FilerPod("hooked", "main")))
		f := s.Filers(&pod)[0]
		const covered = "/sys/kernel/uevent_seqnum"
		f.Sh("echo kind >/product_name")
		_, id, _ := strings.Cut(pod.Status.ContainerStatuses[0].ContainerID, "://")
		On(t, Node1, `nsenter --mount --pid --target "$(cat /run/containerd/io.containerd.runtime.v2.task/k8s.io/$1/init.pid)" /bin/mount -o ro,bind /product_name "$2"`, id, covered)

		for _, to := range []string{Node2.Name, Node3.Name} {
			pod = s.Move(pod, to)
			assert.Equal(t, "kind", f.Sh("cat "+covered))
		}
	})
}

// amongMountsOf calls do in the mount namespace of one of a node's processes.
func amongMountsOf(node *cluster.Machine, pid string, do func() error) error {
	namespace, err := os.Open(node.Path("/proc/" + pid + "/ns/mnt"))
	if err != nil {
		return err
	}
	defer namespace.Close()
	return proc.OnSpareThread(func() error {
		if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)); err != nil {
			return err
		}
		return do()
	})
}

// The test plays a hook that binds a node's libraries into each container, as a monitoring agent's does.
func TestAHooksMountOfTheNodesFilesMovesWhereThoseAreTheSame(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	dir := "/var/tmp/" + s.Namespace
	for _, node := range Lab.Nodes {
		On(t, node, `mkdir -p "$1"; echo library >"$1"/agent.so`, dir)
		t.Cleanup(func() { On(t, node, `rm -r "$1"`, dir) })
	}
	On(t, Node3, `echo another >"$1"/agent.so`, dir)
	pod := s.Start(s.FilerPod("hooked", "main"))
	f := s.Filers(&pod)[0]
	f.Sh("mkdir /agent")
	_, id, _ := strings.Cut(pod.Status.ContainerStatuses[0].ContainerID, "://")
	pid := On(t, Node1, `cat /run/containerd/io.containerd.runtime.v2.task/k8s.io/$1/init.pid`, id)
	var tree int
	require.NoError(t, amongMountsOf(Node1, "1", func() (err error) {
		tree, err = unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		return err
	}))
	require.NoError(t, amongMountsOf(Node1, pid, func() error {
		return errors.Join(unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY, Propagation: unix.MS_PRIVATE}),
			unix.MoveMount(tree, "", unix.AT_FDCWD, "/agent", unix.MOVE_MOUNT_F_EMPTY_PATH), unix.Close(tree))
	}))
	f.Do("open", "/agent/agent.so", "r")

	refused := s.FailedWith(s.Begin(Live(pod, Node3.Name)), v1alpha1.ReasonHostPath)
	assert.Contains(t, refused.Status.Message, dir+", which is missing or has other files on node3")

	for _, to := range []string{Node2.Name, Node1.Name} {
		pod = s.Move(pod, to)
		assert.Equal(t, "library\nread-only", f.Sh("cat /agent/agent.so; touch /agent/new 2>/dev/null || echo read-only"))
	}
	assert.Contains(t, f.Do("read", "/agent/agent.so"), "library")
}

func TestAPodWhoseResizeIsPendingMoves(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("large", "--memory=128")
	LimitMemory(&pod.Spec.Containers[0], "512Mi")
	pod = s.Start(pod)
	before, lower := s.State(pod), resource.MustParse("64Mi")
	s.Kubectl("patch", "pod", pod.Name, "--subresource=resize", "--patch",
		`{"spec":{"containers":[{"name":"main","resources":{"requests":{"memory":"64Mi"},"limits":{"memory":"64Mi"}}}]}}`)
	pod = Await(s, pod, "being resized", func(pod *corev1.Pod) bool { return v1alpha1.PodHas(pod, corev1.PodResizeInProgress) })

	moved := s.Move(pod, Node2.Name)

	s.RequireSame(AddressOf(moved, SubjectPort), before)
	require.Zero(t, Restarts(moved))
	assert.True(t, lower.Equal(*moved.Spec.Containers[0].Resources.Limits.Memory()), "the resize was dropped")
}

func TestAPodThatHasGrownIntoARaisedLimitMoves(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("grown")
	pod.Spec.Containers[0].Command = Script("until [ -e /tmp/grow ]; do sleep 0.1; done; exec /subject --memory=128").Command
	LimitMemory(&pod.Spec.Containers[0], "64Mi")
	pod = s.Start(pod)
	s.Kubectl("patch", "pod", pod.Name, "--subresource=resize", "--patch",
		`{"spec":{"containers":[{"name":"main","resources":{"requests":{"memory":"512Mi"},"limits":{"memory":"512Mi"}}}]}}`)
	pod = Await(s, pod, "resized", func(pod *corev1.Pod) bool {
		return pod.Status.ContainerStatuses[0].Resources.Limits.Memory().Equal(resource.MustParse("512Mi"))
	})
	s.Shell(pod, "main", ": >/tmp/grow")
	before := s.State(pod)

	s.RequireSame(AddressOf(s.Move(pod, Node2.Name), SubjectPort), before)
}

func TestWhatChangesInAPodDuringItsMoveArrives(t *testing.T) {
	Long(t)
	AllowHolds(t)
	for name, c := range map[string]struct {
		sequential, resize bool
		attempts           int32
	}{"labels": {attempts: 1}, "resize": {resize: true, attempts: 2}, "sequential": {sequential: true, resize: true, attempts: 1}} {
		t.Run(name, func(t *testing.T) {
			s, limit := NewSpace(t), "256Mi"
			pod := WithoutInterim(SubjectPod("app", "--memory=1"))
			pod.Labels["former"] = "label"
			LimitMemory(&pod.Spec.Containers[0], limit)
			how := Live(s.Start(pod), Node2.Name)
			how.KeepName = &c.sequential
			m := s.BeginHeld(how, v1alpha1.PhaseCopying)
			dump := s.HoldCRIU(m, Node1, "post-dump")
			s.HoldIn(m, "")
			dump.AwaitPID()

			s.Kubectl("label", "pod", pod.Name, "role=primary", "former-")
			s.Kubectl("annotate", "pod", pod.Name, "note=late")
			if c.resize {
				limit = "512Mi"
				s.Kubectl("patch", "pod", pod.Name, "--subresource=resize", "--patch",
					`{"spec":{"containers":[{"name":"main","resources":{"requests":{"memory":"512Mi"},"limits":{"memory":"512Mi"}}}]}}`)
			}
			if c.attempts > 1 {
				Await(s, m, "given up", func(m *Migration) bool { return m.Status.Phase == v1alpha1.PhaseUndoing || m.Status.Attempt > 1 })
			}
			dump.Release()

			m, moved := s.Succeeded(m, v1alpha1.StrategyLive)
			assert.Equal(t, map[string]string{"app": "app", "role": "primary"}, moved.Labels)
			assert.Equal(t, "late", moved.Annotations["note"])
			assert.Equal(t, limit, moved.Spec.Containers[0].Resources.Limits.Memory().String())
			assert.Equal(t, c.sequential, m.Status.Sequential)
			if !c.sequential {
				assert.Equal(t, c.attempts, m.Status.Attempt)
			}
		})
	}
}

func TestMemoryThatProcessesShareIsCountedOnce(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := s.Start(s.ResidentPod("forks", "forks"))
	s.CheckResidents(pod, s.Residents(pod))

	m := s.AwaitPhase(s.Begin(Spec{PodName: pod.Name, DryRun: true}), v1alpha1.PhaseSucceeded)

	// Five processes have 48 and 16 MiB each, of which the parent has rewritten 12.
	assert.InDelta(t, 48+16+12, m.Status.Source.MemoryBytes>>20, 40)
}
