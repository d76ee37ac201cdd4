package e2e

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/disks"
	"drover.dev/drover/internal/cli"
	. "drover.dev/drover/test/harness"
)

func TestStateOutsideTheAllowListsIsRefusedByName(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	with := func(capability corev1.Capability) func(*corev1.Pod) {
		return func(pod *corev1.Pod) {
			pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{Capabilities: &corev1.Capabilities{Add: []corev1.Capability{capability}}}
		}
	}
	stock := func(pod *corev1.Pod) { pod.Spec.RuntimeClassName = nil }
	const process, file, socket = v1alpha1.ReasonUnsupportedProcess, v1alpha1.ReasonUnsupportedFile, v1alpha1.ReasonUnsupportedSocket
	cases := map[string]struct {
		change  func(*corev1.Pod)
		reason  v1alpha1.Reason
		message string
	}{
		"aio":                {stock, file, `"resident" in container main uses Linux AIO`},
		"key":                {stock, process, "container main has keys in its session keyring"},
		"landlock":           {stock, process, `thread "resident" of "resident" in container main uses landlock`},
		"sealed":             {stock, file, "that is sealed"},
		"thread-descriptors": {nil, process, `thread "resident" of "resident" in container main has a table of descriptors of its own`},
		"thread-folder":      {nil, process, "has a working folder of its own"},
		"thread-namespace":   {with("SYS_ADMIN"), v1alpha1.ReasonUnsupportedNamespace, "has a uts namespace of its own"},
		"time-namespace":     {with("SYS_ADMIN"), v1alpha1.ReasonUnsupportedNamespace, "has a time namespace of its own"},
		"held-namespace":     {with("SYS_ADMIN"), file, "holds uts:["},
		"deadline":           {with("SYS_NICE"), process, "runs under SCHED_DEADLINE"},
		"shared-folder":      {nil, process, "shares its working folder with its parent"},
		"exit-signal":        {nil, process, "ends with signal 10"},
		"32-bit":             {nil, process, `"idle32" in container main is a 32-bit program`},
		"old-packets":        {with("NET_RAW"), socket, "protocol PACKET (family 17, type 10"},
		"socket-file":        {nil, file, `"/shared/socket" with O_PATH`},
		"urgent":             {nil, socket, "unread urgent data"},
	}
	if runtime.GOARCH != "amd64" {
		delete(cases, "32-bit")
	}
	for name, c := range cases {
		pod := s.ResidentPod(name, "--hold="+name)
		pod.Spec.NodeName = Node2.Name
		if c.change != nil {
			c.change(pod)
		}
		s.Create(pod)
	}
	for _, pod := range s.AwaitPods(len(cases)) {
		s.Residents(&pod)
	}
	forecasts := s.CheckEach()
	for name, c := range cases {
		assert.Equal(t, cli.OutcomeFail, forecasts[name].Outcome, name)
		assert.Equal(t, c.reason, forecasts[name].Reason, name)
		assert.Contains(t, strings.ToLower(forecasts[name].Message), strings.ToLower(c.message), name)
	}
}

func TestWhatAppearsAfterTheLastInspectionUndoesTheMove(t *testing.T) {
	AllowHolds(t)
	s := NewSpace(t)
	pod := s.Start(SubjectPod("late"))
	before := s.State(pod)
	m := s.BeginHeld(Live(pod, Node2.Name), v1alpha1.PhaseCopying)
	dump := s.HoldCRIU(m, Node1, "post-dump")
	s.HoldIn(m, "")
	dump.AwaitPID()
	// CRIU's images lack this queue.
	On(t, Node1, EachTask+`: >"/proc/$pid/root/dev/mqueue/late"; done`, string(pod.UID), "container")
	dump.Release()

	m = s.FailedWith(m, v1alpha1.ReasonSysVIPC)
	assert.Contains(t, m.Status.Message, `"/late"`)
	s.RequireRunsOn(pod, before)
}

func TestALargerXSaveAreaIsNoTargetForAProgramWithoutXSAVEC(t *testing.T) {
	Long(t)
	if runtime.GOARCH != "amd64" {
		t.Skip("NOT TESTED: it needs amd64")
	}
	t.Parallel()
	s := NewSpace(t)
	target := s.AwaitSelfTest(Node2, metav1.ConditionTrue).Status
	startedWith := func(name, features string) *corev1.Pod {
		pod := SubjectPod(name, "--memory=1")
		pod.Annotations = map[string]string{v1alpha1.AnnotationOrigin: fmt.Sprintf(
			`{"version":1,"pod":%q,"node":"old","kernel":"5.15","criu":"4.2.0","cpu":%q,"xsave":%d}`, name, features, target.XSaveBytes-64)}
		return s.Start(pod)
	}
	pod := startedWith("fixed", "xsave")
	m := requireRefused(s, pod, Live(pod, Node2.Name), v1alpha1.ReasonIncompatibleNode)
	assert.Contains(t, m.Status.Message, fmt.Sprintf("saves its registers in %d bytes", target.XSaveBytes))

	moved := s.Move(startedWith("without", "sse2"), Node2.Name)
	assert.Contains(t, moved.Annotations[v1alpha1.AnnotationOrigin], fmt.Sprintf(`"xsave":%d`, target.XSaveBytes-64))
	assert.Regexp(t, `"cpus":[1-9]`, moved.Annotations[v1alpha1.AnnotationOrigin])
}

func TestAWritableInlineVolumeIsRefused(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	for name, readOnly := range map[string]bool{"writes": false, "reads": true} {
		pod := SubjectPod(name, "--memory=1")
		Mount(pod, "inline", corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{Driver: disks.Driver, ReadOnly: &readOnly}})
		s.Create(pod)
	}
	pod := s.Pod("writes")
	m := requireRefused(s, pod, Spec{PodName: pod.Name}, v1alpha1.ReasonUnsupportedVolume)
	assert.Contains(t, m.Status.Message, "Inline CSI volume inline is writable")
	assert.Equal(t, cli.OutcomeLive, s.Check(s.Pod("reads").Name)["reads"].Outcome)
}
