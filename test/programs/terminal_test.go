package programs

import (
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/containerd/console"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"drover.dev/drover/api/v1alpha1"
	. "drover.dev/drover/test/harness"
)

// attachment is `kubectl attach` on a terminal.
type attachment struct {
	*Space
	keyboard io.Writer
	detach   func()

	mu     sync.Mutex
	screen strings.Builder
}

func attach(s *Space, pod *corev1.Pod, size console.WinSize) *attachment {
	s.Helper()
	master, path, err := console.NewPty()
	require.NoError(s, err)
	require.NoError(s, master.Resize(size))
	slave, err := os.OpenFile(path, os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(s, err)
	kubectl := Lab.Kubectl(s.Context(), "-n", s.Namespace, "attach", "-it", pod.Name)
	kubectl.Stdin, kubectl.Stdout, kubectl.Stderr = slave, slave, slave
	require.NoError(s, kubectl.Start())
	a := &attachment{Space: s, keyboard: master}
	a.detach = sync.OnceFunc(func() { _, _, _, _ = kubectl.Process.Kill(), kubectl.Wait(), slave.Close(), master.Close() })
	s.Cleanup(a.detach)
	go func() { _, _ = io.Copy(a, master) }()
	// kubectl sends the window's size once it is connected.
	Eventually(s.T, func() error {
		actual := s.Shell(pod, "main", "stty -F /dev/console size")
		return Expect(actual == fmt.Sprint(size.Height, size.Width), "the window has the size %s", actual)
	})
	return a
}

func (a *attachment) Write(data []byte) (int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.screen.Write(data)
}

// enter types keys, and waits for the answer.
func (a *attachment) enter(keys, answer string) {
	a.Helper()
	a.mu.Lock()
	a.screen.Reset()
	a.mu.Unlock()
	_, err := io.WriteString(a.keyboard, keys)
	require.NoError(a, err)
	Eventually(a.T, func() error {
		a.mu.Lock()
		defer a.mu.Unlock()
		return Expect(strings.Contains(a.screen.String(), answer), "after %q the screen has %q, without %q", keys, a.screen.String(), answer)
	})
}

func TestProgramsKeepTheirTerminal(t *testing.T) {
	t.Parallel()
	EachEngine(t, func(t *testing.T, engine v1alpha1.Engine, onRuntime func(*corev1.Pod) *corev1.Pod) {
		t.Parallel()
		const interrupt, suspend = "\x03", "\x1a"
		s := NewSpace(t)
		pod := onRuntime(SubjectPod("shell"))
		main := &pod.Spec.Containers[0]
		main.Command, main.TTY, main.Stdin = []string{"sh"}, true, true
		pod = s.Start(pod)
		a := attach(s, pod, console.WinSize{Height: 33, Width: 111})
		a.enter("secret=$((6*7)); cd /dev; sleep 9999 & echo $secret\r", "42")
		a.enter("awk '{ print $1 * 2 }'\r111\r", "222")
		a.enter(suspend, "Stopped")
		// This job is stopped for reading in the background.
		a.enter("cat & until grep -q stopped /proc/$!/status; do :; done; echo waited$secret\r", "waited42")
		require.Equal(t, engine, s.Check(pod.Name)[pod.Name].Engine)
		a.detach()

		// The first move finds the shell at its prompt, and the second a job in the foreground.
		pod = s.Move(pod, Node2.Name)
		assert.Equal(t, "33 111", s.Shell(pod, "main", "stty -F /dev/console size"))
		a = attach(s, pod, console.WinSize{Height: 44, Width: 122})
		a.enter("echo $secret$PWD\r", "42/dev")
		a.enter("jobs %1\r", "Running")
		a.enter("jobs %2\r", "Stopped")
		a.enter("jobs %3\r", "Stopped")
		a.enter("fg %2\r", "awk")
		a.enter("333\r", "666")
		a.detach()

		pod = s.Move(pod, Node3.Name)
		a = attach(s, pod, console.WinSize{Height: 55, Width: 133})
		a.enter("444\r", "888")
		a.enter(suspend, "Stopped")
		a.enter("fg %2\r", "awk")
		a.enter("1234\r", "2468")
		a.enter(interrupt, "# ")
		a.enter("echo $?-$secret\r", "130-42")
		assert.Contains(t, s.Kubectl("logs", pod.Name), "2468")
		assert.Zero(t, Restarts(s.Pod(pod.Name)))
	})
}

func TestProgramsGetTheirUnreadInput(t *testing.T) {
	t.Parallel()
	s := NewSpace(t)
	pod := SubjectPod("reader")
	main := &pod.Spec.Containers[0]
	main.Command, main.Stdin = Script("until [ -e /go ]; do sleep 1; done; exec cat").Command, true
	pod = s.Start(pod)
	s.Shell(pod, "main", "echo before >/proc/1/fd/0")

	pod = s.Move(pod, Node2.Name)

	kubectl := Lab.Kubectl(t.Context(), "-n", s.Namespace, "attach", "-i", pod.Name)
	kubectl.Stdin = strings.NewReader("after\n")
	require.NoError(t, kubectl.Start())
	t.Cleanup(func() { _ = kubectl.Wait() })
	s.Shell(pod, "main", "touch /go")
	Eventually(t, func() error {
		logs := s.Kubectl("logs", pod.Name)
		return Expect(logs == "before\nafter", "the log is %q", logs)
	})
}
