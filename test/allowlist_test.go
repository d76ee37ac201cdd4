package test

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/cli"
)

func TestStateOutsideTheAllowListsIsRefusedByName(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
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
		pod := s.residentPod(name, "--hold="+name)
		pod.Spec.NodeName = node2.Name
		if c.change != nil {
			c.change(pod)
		}
		s.create(pod)
	}
	for _, pod := range s.awaitPods(len(cases)) {
		s.residents(&pod)
	}
	forecasts := s.checkEach()
	for name, c := range cases {
		assert.Equal(t, cli.OutcomeFail, forecasts[name].Outcome, name)
		assert.Equal(t, c.reason, forecasts[name].Reason, name)
		assert.Contains(t, forecasts[name].Message, c.message, name)
	}
}

func TestWhatAppearsAfterTheLastInspectionUndoesTheMove(t *testing.T) {
	allowHolds(t)
	s := newSpace(t)
	pod := s.start(subjectPod("late"))
	before := s.state(pod)
	m := s.beginHeld(live(pod, node2.Name), v1alpha1.PhaseCopying)
	dump := s.holdCRIU(m, node1, "post-dump")
	s.holdIn(m, "")
	dump.awaitPID()
	// CRIU's images lack this queue.
	on(t, node1, eachTask+`: >"/proc/$pid/root/dev/mqueue/late"; done`, string(pod.UID), "container")
	dump.release()

	m = s.failed(m, v1alpha1.ReasonSysVIPC)
	assert.Contains(t, m.Status.Message, `"/late"`)
	s.requireRunsOn(pod, before)
}

func TestALargerXSaveAreaIsNoTargetForAProgramWithoutXSAVEC(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("NOT TESTED: it needs amd64")
	}
	t.Parallel()
	s := newSpace(t)
	target := s.awaitSelfTest(node2, metav1.ConditionTrue).Status
	startedWith := func(name, features string) *corev1.Pod {
		pod := subjectPod(name, "--memory=1")
		pod.Annotations = map[string]string{v1alpha1.AnnotationOrigin: fmt.Sprintf(
			`{"version":1,"pod":%q,"node":"old","kernel":"5.15","criu":"4.2.0","cpu":%q,"xsave":%d}`, name, features, target.XSaveBytes-64)}
		return s.start(pod)
	}
	pod := startedWith("fixed", "xsave")
	m := s.requireRefused(pod, live(pod, node2.Name), v1alpha1.ReasonIncompatibleNode)
	assert.Contains(t, m.Status.Message, fmt.Sprintf("saves its registers in %d bytes", target.XSaveBytes))

	moved := s.move(startedWith("without", "sse2"), node2.Name)
	assert.Contains(t, moved.Annotations[v1alpha1.AnnotationOrigin], fmt.Sprintf(`"xsave":%d`, target.XSaveBytes-64))
	assert.Regexp(t, `"cpus":[1-9]`, moved.Annotations[v1alpha1.AnnotationOrigin])
}

const (
	scratchDriver = "scratch.test.drover.dev"
	scratchSocket = "/var/lib/kubelet/plugins_registry/test-scratch.sock"
)

// scratchPlugin is a CSI driver whose inline volumes are empty folders.
type scratchPlugin struct{ diskPlugin }

func (*scratchPlugin) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: scratchDriver, Endpoint: scratchSocket, SupportedVersions: []string{"1.0.0"}}, nil
}

func (p *scratchPlugin) NodePublishVolume(ctx context.Context, r *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	return &csi.NodePublishVolumeResponse{}, p.run(ctx, r.GetVolumeId(), "mount", `mkdir -p "$1"`, r.GetTargetPath())
}

func TestAWritableInlineVolumeIsRefused(t *testing.T) {
	t.Parallel()
	s := newSpace(t)
	driver := &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: scratchDriver}, Spec: storagev1.CSIDriverSpec{
		AttachRequired: new(false), VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecycleEphemeral},
	}}
	require.NoError(t, client.IgnoreAlreadyExists(api.Create(t.Context(), driver)))
	_ = os.Remove(node1.Path(scratchSocket)) // It is an earlier run's, if there is one.
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", node1.Path(scratchSocket))
	require.NoError(t, err)
	server, plugin := grpc.NewServer(), &scratchPlugin{diskPlugin{node: node1}}
	registration.RegisterRegistrationServer(server, plugin)
	csi.RegisterNodeServer(server, plugin)
	go func() { _ = server.Serve(listener) }()
	// The driver must outlive the pods.
	t.Cleanup(func() {
		defer server.Stop()
		s.deleteWorkloads()
		s.awaitNoPods()
	})

	for name, readOnly := range map[string]bool{"writes": false, "reads": true} {
		pod := subjectPod(name, "--memory=1")
		mount(pod, "inline", corev1.VolumeSource{CSI: &corev1.CSIVolumeSource{Driver: scratchDriver, ReadOnly: &readOnly}})
		s.create(pod)
	}
	pod := s.pod("writes")
	m := s.requireRefused(pod, spec{PodName: pod.Name}, v1alpha1.ReasonUnsupportedVolume)
	assert.Contains(t, m.Status.Message, "Inline CSI volume inline is writable")
	assert.Equal(t, cli.OutcomeLive, s.check(s.pod("reads").Name)["reads"].Outcome)
}
