package programs

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/internal/cli"
	. "drover.dev/drover/test/harness"
)

func TestProgramsThatCannotMoveAreToldWhy(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	stock := func(pod *corev1.Pod) { pod.Spec.RuntimeClassName = nil }
	cases := map[string]struct {
		containers []string
		change     func(*corev1.Pod)
		reason     v1alpha1.Reason
		message    string
	}{
		"mqueue": {[]string{"--hold=mqueue"}, nil, v1alpha1.ReasonSysVIPC, "POSIX message queue"},
		"forced": {[]string{"--hold=segment"}, func(pod *corev1.Pod) {
			pod.Spec.SecurityContext = &corev1.PodSecurityContext{Sysctls: []corev1.Sysctl{{Name: "kernel.shm_rmid_forced", Value: "1"}}}
		}, v1alpha1.ReasonSysVIPC, "shm_rmid_forced"},
		"packet-pipe": {[]string{"--hold=packet-pipe"}, nil, v1alpha1.ReasonUnsupportedFile, "packet mode"},
		"notify":      {[]string{"--hold=notify"}, nil, v1alpha1.ReasonUnsupportedFile, "F_NOTIFY"},
		"mapped-lock": {[]string{"--hold=mapped-lock"}, nil, v1alpha1.ReasonUnsupportedFile, "no descriptor of the pod holds"},
		"passed":      {[]string{"--hold=sender", "--hold=receiver"}, nil, v1alpha1.ReasonUnsupportedFile, "the same eventfd"},
		"in-flight":   {[]string{"--hold=sender", "--hold=idle-receiver"}, nil, v1alpha1.ReasonUnsupportedSocket, "not received a descriptor"},
		"netlink":     {[]string{"--hold=netlink"}, nil, v1alpha1.ReasonUnsupportedSocket, "netlink"},
		"credentials": {[]string{"--hold=credentials"}, nil, v1alpha1.ReasonUnsupportedSocket, "unread credentials"},
		"backlog":     {[]string{"--hold=backlog"}, nil, v1alpha1.ReasonUnsupportedSocket, "does not accept"},
		"outside":     {[]string{"--hold=outside"}, nil, v1alpha1.ReasonUnsupportedSocket, "outside the pod"},
		"traced":      {[]string{"--hold=traced"}, nil, v1alpha1.ReasonUnsupportedProcess, "traced"},
		"adopted": {[]string{""}, func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Command, pod.Spec.Containers[0].Args = Script("/resident --hold=adopted & wait").Command, nil
		}, v1alpha1.ReasonUnsupportedProcess, "adopted"},
		"host-pids":   {[]string{""}, func(pod *corev1.Pod) { pod.Spec.HostPID = true }, v1alpha1.ReasonHostNamespace, "hostPID"},
		"host-ipc":    {[]string{""}, func(pod *corev1.Pod) { pod.Spec.HostIPC = true }, v1alpha1.ReasonHostNamespace, "hostIPC"},
		"users":       {[]string{"--hold=user-namespace"}, nil, v1alpha1.ReasonUnsupportedNamespace, "user namespace"},
		"no-terminal": {[]string{"--hold=no-terminal"}, func(pod *corev1.Pod) { pod.Spec.Containers[0].TTY = true }, v1alpha1.ReasonTerminal, "does not hold"},
		"stock-unix":  {[]string{"unix-owner", "unix-guest"}, stock, v1alpha1.ReasonNeedsDroverRuntime, "Unix socket"},
		"stock-forks": {[]string{"forks"}, func(pod *corev1.Pod) {
			stock(pod)
			LimitMemory(&pod.Spec.Containers[0], "160Mi")
		}, v1alpha1.ReasonMemoryLimit, "its limit is 160 MiB"},
		"stock-job": {[]string{""}, func(pod *corev1.Pod) {
			stock(pod)
			main := &pod.Spec.Containers[0]
			main.Command, main.Args, main.TTY = []string{"sh", "-mc", "/resident; :"}, nil, true
		}, v1alpha1.ReasonNeedsDroverRuntime, "/dev/tty"},
	}
	for name, c := range cases {
		pod := s.ResidentPod(name, c.containers...)
		// The other nodes have less to do.
		pod.Spec.NodeName = Node3.Name
		if c.change != nil {
			c.change(pod)
		}
		s.Create(pod)
	}
	connectFromOutside(s, s.Pod("outside"), "outside")
	for _, pod := range s.AwaitPods(len(cases)) {
		s.Residents(&pod)
	}

	forecasts := s.CheckEach()
	for name, c := range cases {
		assert.Equal(t, cli.OutcomeFail, forecasts[name].Outcome, name)
		assert.Equal(t, c.reason, forecasts[name].Reason, name)
		assert.Contains(t, forecasts[name].Message, c.message, name)
	}
}

// connectFromOutside connects this process to a socket in the /shared of a pod on node3.
func connectFromOutside(s *Space, pod *corev1.Pod, socket string) {
	volume := filepath.Join("/var/lib/kubelet/pods", string(pod.UID), "volumes/kubernetes.io~empty-dir/shared")
	// The path is too long for a socket address.
	folder, err := unix.Open(Node3.Path(volume), unix.O_PATH|unix.O_CLOEXEC, 0)
	require.NoError(s, err)
	client, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(s, err)
	s.Cleanup(func() { _, _ = unix.Close(folder), unix.Close(client) })
	Eventually(s.T, func() error {
		return unix.Connect(client, &unix.SockaddrUnix{Name: fmt.Sprintf("/proc/self/fd/%d/%s", folder, socket)})
	})
}
