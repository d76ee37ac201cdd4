//go:build faults

package test

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
)

func TestAMillionFilesMoveAndTwoMillionAreRefused(t *testing.T) {
	s := newSpace(t)
	pod := subjectPod("crowded")
	mount(pod, "many", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	pod = s.start(pod)
	before := s.state(pod)
	crowd := func(prefix string) {
		s.shell(pod, "main", "for folder in $(seq 1000); do mkdir /many/"+prefix+"$folder; cd /many/"+prefix+"$folder; seq 1000 | xargs touch; done")
	}
	crowd("first-")

	var checks sync.WaitGroup
	for range 3 {
		checks.Go(func() {
			// The time allowed is for a check that does not get on.
			output, err := s.try("drover", "check", pod.Name, "--timeout=10s")
			assert.NoError(t, err)
			assert.Regexp(t, "Live +CRIU", output)
		})
	}
	checks.Wait()
	s.kubectl("drover", "migrate", pod.Name, "--to", node2.Name, "--strategy=Live", "--timeout=30m")

	pod = s.podOf("crowded")
	s.requireSame(addressOf(pod, subjectPort), before)
	assert.Equal(t, "1001001", s.shell(pod, "main", "find /many | wc -l"))

	crowd("second-")
	began := time.Now()
	m := s.failed(s.begin(live(pod, node1.Name)), v1alpha1.ReasonTooLarge)
	t.Logf("refused after %s", time.Since(began))
	assert.Contains(t, m.Status.Message, "more than 2,000,000 files")
	s.shell(pod, "main", "rm -r /many/*") // The kubelet would do that during the next test.
}
