package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

func TestFilesThatCannotMoveAreRefusedByName(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	names := []string{"main", "peer"}
	pod, stock := s.filerPod("drover", names...), s.filerPod("stock", names...)
	initScript(pod, "touch /disk/file")
	mountSubPath(pod, "disk", "file", "/file")
	pod.Spec.Containers[1].SecurityContext = &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{"SYS_ADMIN"}}}
	stock.Spec.RuntimeClassName = nil
	s.create(stock)
	pod, stock = s.start(pod), s.pod(stock.Name)

	filers := s.filers(&pod)
	f := filers[0]
	f.do("open", "/disk/leased", "rw")
	f.do("lock", "/disk/leased", "lease")
	f.do("open", "/ram/removed", "rw")
	f.do("watch", "/ram/removed")
	f.sh("rm /ram/removed /disk/file; ln -s disk /symlink")
	f.do("watch", "/symlink", "nofollow")
	f.do("watch", "/bin", "once")
	// The runtime's hooks make such mounts from outside.
	filers[1].sh("mkdir /hooked /lazy; for d in /hooked /lazy /dev/shm; do mount -t tmpfs hook $d; done")
	filers[1].do("open", "/lazy/file", "rw")
	filers[1].sh("umount -l /lazy")
	f.events()
	s.assertRefusals(pod, v1alpha1.ReasonUnsupportedFile,
		`holds a write lease on "/disk/leased"`, `watches "/ram/removed", which has been removed`, `the symbolic link "/symlink"`, "IN_ONESHOT",
		`mounts "file" of emptyDir disk at /file`, "a mount at /hooked", "a mount at /dev/shm", `"/file", which is on no mount`)

	filers = s.filers(&stock)
	f = filers[0]
	f.do("watch", "/bin")
	f.do("open", "/disk/relinked", "rw")
	for _, each := range filers {
		each.do("open", "/dev/shm/segment", "rw")
	}
	f.sh("ln /disk/relinked /disk/kept; rm /disk/relinked /dev/shm/segment")
	s.assertRefusals(stock, v1alpha1.ReasonNeedsDroverRuntime, `watches "/bin"`, `holds "/disk/relinked"`, `share the removed file "/dev/shm/segment"`)
}

// assertRefusals requires preflight to find these problems and no others.
func (s *space) assertRefusals(pod *corev1.Pod, reason v1alpha1.Reason, texts ...string) {
	s.Helper()
	source := s.failed(s.begin(live(pod, node2.Name)), reason).Status.Source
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
