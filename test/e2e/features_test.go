package e2e

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

func TestWhatCannotBeCarriedIsAbsentUnderEveryProfile(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	const permissive = "/var/lib/kubelet/seccomp/permissive.json"
	for _, node := range Lab.Nodes[:2] {
		On(t, node, `mkdir -p "${1%/*}"; echo "$2" >"$1"`, permissive, `{"defaultAction":"SCMP_ACT_ALLOW","syscalls":[{"names":["acct"],"action":"SCMP_ACT_ERRNO"}]}`)
		t.Cleanup(func() { On(t, node, `rm "$1"`, permissive) })
	}
	// A container for each profile. Each listens as a Go server does by default.
	pod := SubjectPod("plain")
	pod.Spec.Containers = nil
	ports := map[corev1.SeccompProfileType]int{corev1.SeccompProfileTypeUnconfined: 8080, corev1.SeccompProfileTypeRuntimeDefault: 8081, corev1.SeccompProfileTypeLocalhost: 8082}
	for kind, port := range ports {
		profile := &corev1.SeccompProfile{Type: kind}
		if kind == corev1.SeccompProfileTypeLocalhost {
			profile.LocalhostProfile = new("permissive.json")
		}
		pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{
			Name: strings.ToLower(string(kind)), Image: SubjectImage, Args: []string{"--hold=mptcp", "--memory=1", "--listen=" + AddressOf(pod, port)},
			SecurityContext: &corev1.SecurityContext{SeccompProfile: profile},
		})
	}
	requireAbsent := func(pod *corev1.Pod) {
		for kind, port := range ports {
			assert.Empty(t, s.Get(AddressOf(pod, port), "/features"), kind)
			assert.Empty(t, s.Shell(pod, strings.ToLower(string(kind)), "/subject --features"), "an exec under %s", kind)
		}
	}
	pod = s.Start(pod)
	requireAbsent(pod)
	requireAbsent(s.Move(pod, Node2.Name))
}

func TestTheAnnotationTurnsEachFeatureBackOn(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	podWith := func(name, enable string) *corev1.Pod {
		pod := SubjectPod(name, "--memory=1")
		pod.Annotations = map[string]string{v1alpha1.AnnotationEnable: enable}
		return pod
	}
	stock := podWith("stock", "")
	stock.Spec.RuntimeClassName = nil
	s.Create(stock)
	s.Create(podWith("misspelt", "iouring"))
	features := map[string]struct {
		pod    string
		reason v1alpha1.Reason
	}{
		"mptcp":            {"mptcp", v1alpha1.ReasonUnsupportedSocket},
		"io_uring":         {"uring", v1alpha1.ReasonUnsupportedFile},
		"pkeys":            {"pkeys", v1alpha1.ReasonUnsupportedProcess},
		"aio":              {"aio", v1alpha1.ReasonUnsupportedFile},
		"amx":              {"amx", v1alpha1.ReasonUnsupportedProcess},
		"landlock":         {"landlock", v1alpha1.ReasonUnsupportedProcess},
		"keyrings":         {"keyrings", v1alpha1.ReasonUnsupportedProcess},
		"syscall_dispatch": {"dispatch", v1alpha1.ReasonUnsupportedProcess},
		"mseal":            {"mseal", v1alpha1.ReasonUnsupportedFile},
	}
	for feature, c := range features {
		s.Create(podWith(c.pod, feature))
	}

	ofTheNode := strings.Split(s.Get(AddressOf(s.Pod("stock"), SubjectPort), "/features"), ",")
	for feature, c := range features {
		t.Run(feature, func(t *testing.T) {
			if !slices.Contains(ofTheNode, feature) {
				t.Skipf("NOT TESTED: this machine has no %s", feature)
			}
			s := &Space{T: t, Namespace: s.Namespace}
			require.Equal(t, feature, s.Get(AddressOf(s.Pod(c.pod), SubjectPort), "/features"))
			forecast := s.Check(c.pod)[c.pod]
			assert.Equal(t, c.reason, forecast.Reason)
			assert.Contains(t, forecast.Message, v1alpha1.AnnotationEnable+" names "+feature)
		})
	}
	Eventually(t, func() error {
		events := s.Kubectl("get", "events", "--field-selector", "involvedObject.name=misspelt")
		return Expect(strings.Contains(events, `annotation drover.dev/enable is malformed: "iouring" is not one of`), "the events are: %s", events)
	})
}
