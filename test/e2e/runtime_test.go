package e2e

import (
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// What a Drover pod does without is the subject of features_test.go.
func TestAPodThatNeverMovesIsAsOnRunc(t *testing.T) {
	s := NewSpace(t)
	// Such a pod does not need the agent.
	Stop(t, Node1, cluster.Agent)
	const describe = `read line; echo "$line"; id; ulimit -a; grep -E '^(Cap|Sig[IB]|NoNewPrivs)' /proc/self/status
		cut -d' ' -f5,6 /proc/self/mountinfo | sort; ls /proc/self/fd /dev; cat /proc/self/oom_score_adj; echo oops >&2; exit 7`

	seen := map[string][]string{}
	for name, runtimeClass := range map[string]*string{"drover": new(v1alpha1.RuntimeClass), "runc": nil} {
		pod := SubjectPod(name)
		pod.Spec.RuntimeClassName, pod.Spec.RestartPolicy = runtimeClass, corev1.RestartPolicyNever
		pod.Spec.Containers[0].Command, pod.Spec.Containers[0].Stdin = []string{"sh", "-c", describe}, true
		pod = s.Start(pod)
		output, _ := s.Try("exec", name, "--", "sh", "-c", "exit 5")
		assert.Contains(t, output, "exit code 5")

		attach := Lab.Kubectl(t.Context(), "-n", s.Namespace, "attach", "-i", name)
		keyboard, err := attach.StdinPipe()
		require.NoError(t, err)
		_, err = io.WriteString(keyboard, "typed\n")
		require.NoError(t, errors.Join(err, attach.Run()))
		pod = Await(s, pod, "failed", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodFailed })
		assert.EqualValues(t, 7, pod.Status.ContainerStatuses[0].State.Terminated.ExitCode)
		// The two streams interleave as they like.
		seen[name] = slices.Sorted(strings.SplitSeq(s.Kubectl("logs", name), "\n"))
	}
	assert.Subset(t, seen["drover"], []string{"typed", "oops"})
	assert.Equal(t, seen["runc"], seen["drover"])
}

func TestTheAnnotationAloneOnlyDelaysAStart(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("pretender")
	pod.Annotations = map[string]string{v1alpha1.AnnotationAwaitRestore: "../no such migration", "org.criu.config": "/etc/passwd"}
	pod = s.Start(pod)
	before := s.State(pod)
	s.RequireSame(AddressOf(s.Move(pod, Node2.Name), SubjectPort), before)
}
