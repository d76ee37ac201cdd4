package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestFilesThatCannotMoveAreRefusedByName(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	names := []string{"main", "peer"}
	pod, stock := s.FilerPod("drover", names...), s.FilerPod("stock", names...)
	initScript(pod, "touch /disk/file")
	mountSubPath(pod, "disk", "file", "/file")
	pod.Spec.Containers[1].SecurityContext = &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"SYS_ADMIN"}}}
	stock.Spec.RuntimeClassName = nil
	s.Create(stock)
	pod, stock = s.Start(pod), s.Pod(stock.Name)

	filers := s.Filers(&pod)
	f := filers[0]
	f.Do("open", "/disk/leased", "rw")
	f.Do("lock", "/disk/leased", "lease")
	f.Do("open", "/ram/removed", "rw")
	f.Do("watch", "/ram/removed")
	f.Sh("rm /ram/removed /disk/file; ln -s disk /symlink")
	f.Do("watch", "/symlink", "nofollow")
	f.Do("watch", "/bin", "once")
	// The runtime's hooks make such mounts from outside.
	filers[1].Sh("mkdir /hooked /lazy; for d in /hooked /lazy /dev/shm; do mount -t tmpfs hook $d; done")
	filers[1].Do("open", "/lazy/file", "rw")
	filers[1].Sh("umount -l /lazy")
	f.Events()
	assertRefusals(s, pod, v1alpha1.ReasonUnsupportedFile,
		`holds a write lease on "/disk/leased"`, `watches "/ram/removed", which has been removed`, `the symbolic link "/symlink"`, "IN_ONESHOT",
		`mounts "file" of emptyDir disk at /file`, "a mount at /hooked", "a mount at /dev/shm", `"/file", which is on no mount`)

	filers = s.Filers(&stock)
	f = filers[0]
	f.Do("watch", "/bin")
	f.Do("open", "/disk/relinked", "rw")
	for _, each := range filers {
		each.Do("open", "/dev/shm/segment", "rw")
	}
	f.Sh("ln /disk/relinked /disk/kept; rm /disk/relinked /dev/shm/segment")
	assertRefusals(s, stock, v1alpha1.ReasonNeedsDroverRuntime, `watches "/bin"`, `holds "/disk/relinked"`, `share the removed file "/dev/shm/segment"`)
}

// assertRefusals requires preflight to find these problems and no others.
func assertRefusals(s *Space, pod *corev1.Pod, reason v1alpha1.Reason, texts ...string) {
	s.Helper()
	source := s.FailedWith(s.Begin(Live(pod, Node2.Name)), reason).Status.Source
	assert.Equal(s, v1alpha1.SourceRefused, source.State)
	var messages string
	for _, problem := range source.Problems {
		assert.Equal(s, reason, problem.Reason, problem.Message)
		messages += problem.Message + "\n"
	}
	for _, text := range texts {
		assert.Contains(s, messages, text)
	}
	assert.Len(s, source.Problems, len(texts), messages)
}
