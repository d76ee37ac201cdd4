package e2e

import (
	"regexp"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/cluster"
	. "drover.dev/drover/test/harness"
)

// sharingPids adds a container that runs the script, and one that has children and counts the signals that it gets.
func sharingPids(pod *corev1.Pod, script string) *corev1.Pod {
	pod.Spec.ShareProcessNamespace = new(true)
	Mount(pod, "shared", corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}})
	const counter = `trap 'n=$((n+1)); echo $n >/shared/count' HUP; for i in 1 2 3; do sleep 9999 & done; echo $$$$ >/shared/pid; while :; do wait || :; done`
	for name, script := range map[string]string{"counter": counter, "other": script} {
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: name, Image: SubjectImage, Command: Script(script).Command, VolumeMounts: pod.Spec.Containers[0].VolumeMounts})
	}
	return pod
}

func awaitFile(s *Space, pod *corev1.Pod, path, pattern string) {
	s.Helper()
	Eventually(s.T, func() error {
		text := s.Shell(pod, "main", "cat "+path+" 2>/dev/null || :")
		return Expect(regexp.MustCompile("^"+pattern+`\s*$`).MatchString(text), "%s has %q", path, text)
	})
}

func TestContainersThatShareTheirPidsMoveTogether(t *testing.T) {
	Long(t)
	t.Parallel()
	const processes = `for p in /proc/[0-9]*; do case $(cat $p/comm 2>/dev/null) in sleep|subject) cut -d' ' -f1,2,4,5,6,22 $p/stat; esac; done`
	for name, c := range map[string]struct {
		pod      *corev1.Pod
		keepName bool
	}{"live": {SubjectPod("subject"), false}, "sequential": {WithoutInterim(SubjectPod("subject")), true}, "stock runtime": {StockPodOn("subject", Node1), false}} {
		t.Run(name, func(t *testing.T) {
			if name != "live" {
				Long(t)
			}
			t.Parallel()
			s := NewSpace(t)
			pod := s.Start(sharingPids(c.pod, "exec sleep 9999"))
			awaitCount := func(want int) {
				awaitFile(s, pod, "/shared/pid", `\d+`)
				s.Shell(pod, "main", `kill -HUP $(cat /shared/pid)`)
				awaitFile(s, pod, "/shared/count", strconv.Itoa(want))
			}
			awaitCount(1)
			before, listed := s.State(pod), s.Shell(pod, "counter", processes)
			require.Regexp(t, `(?s)(\(sleep\).*){4}`, listed)

			for i, to := range []*cluster.Machine{Node2, Node3} {
				last, _ := strconv.Atoi(s.Shell(pod, "main", "echo $$"))
				spec := Live(pod, to.Name)
				spec.KeepName = &c.keepName
				_, pod = s.Succeeded(s.Begin(spec), v1alpha1.StrategyLive)

				s.RequireSame(AddressOf(pod, SubjectPort), before)
				assert.Equal(t, listed, s.Shell(pod, "counter", processes), "pids, parents, groups, sessions and start times")
				next, _ := strconv.Atoi(s.Shell(pod, "main", "echo $$"))
				assert.Greater(t, next, last)
				awaitCount(i + 2)
			}
			assert.Zero(t, Restarts(s.Pod(pod.Name)))
		})
	}
}

func TestWhatCannotMoveUnderSharedPidsIsRefusedByName(t *testing.T) {
	t.Parallel()
	for want, script := range map[string]string{
		`"sleep" in container other has lost its parent`: `(sleep 9999 &); echo done >/shared/done; exec sleep 9999`,
		`/stat", of a process in another container`:      `until test -s /shared/pid; do sleep 0.05; done; exec 3</proc/$(cat /shared/pid)/stat; echo done >/shared/done; exec sleep 9999`,
	} {
		s := NewSpace(t)
		pod := s.Start(sharingPids(SubjectPod("subject"), script))
		awaitFile(s, pod, "/shared/done", "done")
		output, _ := Lab.Kubectl(t.Context(), "drover", "check", "-n", s.Namespace, pod.Name).CombinedOutput()
		assert.Contains(t, string(output), want)
	}
}
