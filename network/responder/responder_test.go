package responder

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"

	"drover.dev/drover/network"
	"drover.dev/drover/network/kernel"
	"drover.dev/drover/network/lock"
	"drover.dev/drover/network/networktest"
)

const kubeletVariable = "DROVER_TEST_IS_KUBELET"

func TestMain(m *testing.M) {
	if os.Getenv(kubeletVariable) == "" {
		networktest.Main(m)
	} else if err := runKubelet(); err != nil {
		log.Fatal(err)
	}
}

// runKubelet reads "KIND ADDRESS" lines and prints the result of each probe.
func runKubelet() error {
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		kind, address, _ := strings.Cut(lines.Text(), " ")
		result, err := probe(kind, address)
		if err != nil {
			result = err.Error()
		}
		fmt.Println(result)
	}
	return lines.Err()
}

var inFlight net.Conn

func probe(kind, address string) (string, error) {
	unverified := &tls.Config{InsecureSkipVerify: true} //nolint:gosec // as the kubelet does
	switch kind {
	case "begin": // a probe that "finish" completes
		var err error
		inFlight, err = net.DialTimeout("tcp", address, networktest.Patience)
		return "open", err
	case "finish":
		if _, err := fmt.Fprint(inFlight, "GET / HTTP/1.0\r\n\r\n"); err != nil {
			return "", err
		}
		return networktest.Receive(inFlight, len("HTTP/1.0 200"), networktest.Patience)
	case "tcp":
		conn, err := net.DialTimeout("tcp", address, networktest.Patience)
		if err != nil {
			return "", err
		}
		return "open", conn.Close()
	case "grpc", "grpcs":
		security := map[string]credentials.TransportCredentials{"grpc": insecure.NewCredentials(), "grpcs": credentials.NewTLS(unverified)}
		conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(security[kind]), grpc.WithNoProxy())
		if err != nil {
			return "", err
		}
		defer func() { _ = conn.Close() }()
		ctx, cancel := context.WithTimeout(context.Background(), networktest.Patience)
		defer cancel()
		reply, err := grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{Service: "any"})
		return reply.GetStatus().String(), err
	default:
		client := http.Client{Timeout: networktest.Patience, Transport: &http.Transport{TLSClientConfig: unverified, DisableKeepAlives: true, ForceAttemptHTTP2: kind == "h2"}}
		reply, err := client.Get(strings.Replace(kind, "h2", "https", 1) + "://" + address + "/healthz")
		if err != nil {
			return "", err
		}
		return reply.Status, reply.Body.Close()
	}
}

type kubelet struct {
	pid   int
	probe func(kind, address string) string
}

// startKubelet runs a prober in a new cgroup beneath the test's own.
func startKubelet(t *testing.T) kubelet {
	t.Helper()
	root, err := cgroup2Root()
	require.NoError(t, err)
	own, err := cgroupPath(os.Getpid())
	require.NoError(t, err)
	dir, err := os.MkdirTemp(filepath.Join(root, own), "drover-network-test-")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.Remove(dir)) })
	cgroup, err := os.Open(dir)
	require.NoError(t, err)
	defer func() { require.NoError(t, cgroup.Close()) }()

	cmd := exec.Command("/proc/self/exe")
	cmd.Env = []string{kubeletVariable + "=1"}
	cmd.SysProcAttr = &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(cgroup.Fd())}
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { require.NoError(t, errors.Join(in.Close(), cmd.Wait())) })
	results := bufio.NewScanner(out)
	return kubelet{cmd.Process.Pid, func(kind, address string) string {
		_, _ = fmt.Fprintln(in, kind, address)
		results.Scan()
		return results.Text()
	}}
}

func (k kubelet) findPID() (int, error) { return k.pid, nil }

// exit stands for the end of the process. It also removes a table that diverts no pod, for the next test's sake.
func (r *Responder) exit() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.diverted {
		kernel.DeleteTable(r.conn, probeTable)
	}
	r.diverted = false
	return errors.Join(r.conn.Flush(), r.conn.CloseLasting(), r.server.close())
}

const (
	fromResponder = "200 OK"
	fromPod       = "404 Not Found"
)

func newWebPod(t *testing.T) network.Pod {
	t.Helper()
	pod := networktest.NewPod(t, networktest.BridgeCNI)
	listener := networktest.Listen(t, pod, ":80")
	server := http.Server{Handler: http.NotFoundHandler(), ReadHeaderTimeout: networktest.Patience}
	go func() { _ = server.Serve(listener) }()
	return pod
}

func TestResponderAnswersOnlyTheKubelet(t *testing.T) {
	networktest.EachFamily(t, func(t *testing.T, i int) {
		k, neighbour := startKubelet(t), startKubelet(t)
		pod, other := newWebPod(t), newWebPod(t)
		address := networktest.At(pod.Addrs[i], 80)
		responder, err := New(k.findPID)
		require.NoError(t, err)
		networktest.Timed(t, "Divert", func() error { return responder.Divert(pod) })
		require.NoError(t, responder.Divert(pod))

		require.Equal(t, fromPod, k.probe("http", networktest.At(other.Addrs[i], 80)))
		require.Equal(t, fromPod, neighbour.probe("http", address))
		for _, entry := range []string{address, networktest.At(networktest.NewService(t, pod.Addrs[i]), 80)} {
			conn := networktest.Dial(t, networktest.NewPod(t, networktest.RoutedCNI), "tcp", entry)
			networktest.Send(t, conn, "GET / HTTP/1.0\r\n\r\n")
			networktest.Expect(t, conn, "HTTP/1.0 "+fromPod)
		}

		locked, err := lock.Prepare(pod)
		require.NoError(t, err)
		defer locked.Close()
		require.NoError(t, locked.Engage())
		for kind, want := range map[string]string{
			"tcp": "open", "http": fromResponder, "https": fromResponder, "h2": fromResponder, "grpc": "SERVING", "grpcs": "SERVING",
		} {
			require.Equal(t, want, k.probe(kind, networktest.At(pod.Addrs[i], 8443)), kind)
		}
		require.NoError(t, lock.Remove(pod))

		networktest.Timed(t, "Undivert", func() error { return responder.Undivert(pod) })
		require.NoError(t, responder.Undivert(pod))
		require.Equal(t, fromPod, k.probe("http", address))
		require.NoError(t, responder.exit())
		require.NoError(t, networktest.Run("! nft list tables | grep drover"))
	})
}

func TestResponderSurvivesRestarts(t *testing.T) {
	k := startKubelet(t)
	var pid atomic.Int64
	pid.Store(int64(k.pid))
	findPID := func() (int, error) { return int(pid.Load()), nil }
	kept, dropped := newWebPod(t), newWebPod(t)
	kept.UID = `a "quoted"; uid`

	first, err := New(findPID)
	require.NoError(t, err)
	require.NoError(t, errors.Join(first.Divert(kept), first.Divert(dropped), first.exit()))

	second, err := New(findPID)
	require.NoError(t, err)
	require.Equal(t, fromResponder, k.probe("http", networktest.At(dropped.Addrs[0], 80)))
	require.NoError(t, second.Reconcile([]string{kept.UID}))
	require.Equal(t, fromPod, k.probe("http", networktest.At(dropped.Addrs[0], 80)))
	require.Equal(t, fromResponder, k.probe("http", networktest.At(kept.Addrs[1], 80)))

	restarted := startKubelet(t)
	pid.Store(int64(restarted.pid))
	require.Eventually(t, func() bool { return restarted.probe("http", networktest.At(kept.Addrs[0], 80)) == fromResponder }, networktest.Patience, 10*time.Millisecond)
	require.Equal(t, fromPod, k.probe("http", networktest.At(kept.Addrs[0], 80)))
	require.NoError(t, errors.Join(second.Reconcile(nil), second.exit()))
}

func TestProbesInFlightKeepTheirServer(t *testing.T) {
	k, pod := startKubelet(t), newWebPod(t)
	responder, err := New(k.findPID)
	require.NoError(t, err)
	require.Equal(t, "open", k.probe("begin", networktest.At(pod.Addrs[0], 80)))
	require.NoError(t, responder.Divert(pod))
	require.Equal(t, "HTTP/1.0 404", k.probe("finish", ""))

	require.Equal(t, "open", k.probe("begin", networktest.At(pod.Addrs[0], 80)))
	require.NoError(t, responder.Undivert(pod))
	require.Equal(t, "HTTP/1.0 200", k.probe("finish", ""))
	require.NoError(t, responder.exit())
}

func TestResponderRefusesASharedCgroup(t *testing.T) {
	responder, err := New(func() (int, error) { return os.Getpid(), nil })
	require.NoError(t, err)
	require.ErrorContains(t, responder.Divert(networktest.NewPod(t, networktest.BridgeCNI)), "one of its own")
	require.NoError(t, responder.exit())
}

func TestProbeServerLimitsHeaders(t *testing.T) {
	server, err := startProbeServer()
	require.NoError(t, err)
	conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", server.ports[kernel.IPv4.Proto]))
	require.NoError(t, err)
	networktest.Send(t, conn, "GET /"+strings.Repeat("x", maxProbeBytes+8192))
	networktest.Expect(t, conn, "HTTP/1.1 431")
	require.NoError(t, errors.Join(conn.Close(), server.close()))
}
