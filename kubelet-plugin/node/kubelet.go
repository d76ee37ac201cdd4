package node

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
)

const (
	// CheckpointTimeout is when containerd cuts a dump short.
	CheckpointTimeout = 10 * time.Minute
	maxReplyBytes     = 4096
)

// Kubelet is the node's kubelet.
type Kubelet struct {
	// Root is its --root-dir.
	Root string
	// Node is the name in its serving certificate.
	Node string
	// Credentials are the node's own.
	Credentials *rest.Config
}

// ArchiveDir is where it writes checkpoints.
func (k Kubelet) ArchiveDir() string { return filepath.Join(k.Root, "checkpoints") }

// Pid returns the process that listens on the kubelet's own socket.
func (k Kubelet) Pid() (int, error) {
	pid, err := ListenerPid(filepath.Join(k.Root, "pod-resources", "kubelet.sock"))
	if err != nil {
		return 0, fmt.Errorf("find the kubelet: %w", err)
	}
	return pid, nil
}

// ListenerPid returns the process that listens on a Unix socket.
func ListenerPid(socket string) (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: socket}); err != nil {
		return 0, fmt.Errorf("connect to %s: %w", socket, err)
	}
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, err
	}
	return int(peer.Pid), nil
}

// Checkpoint calls the checkpoint API of the kubelet at address, and returns the
// path of the archive.
func (k Kubelet) Checkpoint(ctx context.Context, address netip.AddrPort, namespace, pod, container string) (string, error) {
	client, err := k.client()
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, CheckpointTimeout)
	defer cancel()
	endpoint := url.URL{Scheme: "https", Host: address.String(), RawQuery: "timeout=" + strconv.Itoa(int(CheckpointTimeout.Seconds()))}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, endpoint.JoinPath("/checkpoint", namespace, pod, container).String(), nil)
	if err != nil {
		return "", err
	}
	request.Close = true
	response, err := client.Do(request)
	if err != nil {
		return "", fmt.Errorf("call the kubelet checkpoint API: %w", err)
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxReplyBytes))
	if err != nil {
		return "", err
	}
	var reply struct{ Items []string }
	if response.StatusCode != http.StatusOK || json.Unmarshal(body, &reply) != nil || len(reply.Items) != 1 {
		return "", fmt.Errorf("the kubelet checkpoint API answered %s: %s", response.Status, body)
	}
	return reply.Items[0], nil
}

// client trusts the cluster's CA, and the certificate that a kubelet signs for
// itself where the cluster issues none.
func (k Kubelet) client() (*http.Client, error) {
	config := rest.CopyConfig(k.Credentials)
	if config.CAFile != "" {
		var err error
		if config.CAData, err = os.ReadFile(config.CAFile); err != nil {
			return nil, err
		}
	}
	selfSigned, _ := os.ReadFile(filepath.Join(k.Root, "pki", "kubelet.crt"))
	config.CAFile, config.CAData = "", slices.Concat(config.CAData, []byte("\n"), selfSigned)
	config.ServerName = k.Node
	config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	return rest.HTTPClientFor(config)
}
