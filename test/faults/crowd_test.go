package faults

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestAMillionFilesMoveAndTwoMillionAreRefused(t *testing.T) {
	s := NewSpace(t)
	pod := SubjectPod("crowded")
	Mount(pod, "many", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	pod = s.Start(pod)
	before := s.State(pod)
	crowd := func(prefix string) {
		s.Shell(pod, "main", "for folder in $(seq 1000); do mkdir /many/"+prefix+"$folder; cd /many/"+prefix+"$folder; seq 1000 | xargs touch; done")
	}
	crowd("first-")

	var checks sync.WaitGroup
	for range 3 {
		checks.Go(func() {
			// The time allowed is for a check that does not get on.
			output, err := s.Try("drover", "check", pod.Name, "--timeout=10s")
			assert.NoError(t, err)
			assert.Regexp(t, "Live +CRIU", output)
		})
	}
	checks.Wait()
	s.Kubectl("drover", "migrate", pod.Name, "--to", Node2.Name, "--strategy=Live", "--keep-name=false", "--timeout=30m")

	pod = s.PodOf("crowded")
	s.RequireSame(AddressOf(pod, SubjectPort), before)
	assert.Equal(t, "1001001", s.Shell(pod, "main", "find /many | wc -l"))

	crowd("second-")
	began := time.Now()
	m := s.FailedWith(s.Begin(Live(pod, Node1.Name)), v1alpha1.ReasonTooLarge)
	t.Logf("refused after %s", time.Since(began))
	assert.Contains(t, m.Status.Message, "more than 2,000,000 files")
	s.Shell(pod, "main", "rm -r /many/*") // The kubelet would do that during the next test.
}
