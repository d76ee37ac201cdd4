package node

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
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

	"github.com/prometheus/procfs"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"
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

// commandLine returns the running kubelet's arguments, and where this process finds a path that they name.
func (k Kubelet) commandLine() (args []string, locate func(path string) string, err error) {
	pid, err := k.Pid()
	if err != nil {
		return nil, nil, err
	}
	process, err := procfs.NewProc(pid)
	if err != nil {
		return nil, nil, err
	}
	if args, err = process.CmdLine(); err != nil {
		return nil, nil, err
	} else if len(args) == 0 {
		return nil, nil, errors.New("the kubelet has ended")
	}
	return args[1:], func(path string) string {
		if filepath.IsAbs(path) {
			return fmt.Sprintf("/proc/%d/root%s", pid, path)
		}
		return fmt.Sprintf("/proc/%d/cwd/%s", pid, path)
	}, nil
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

// client trusts the cluster's CA, and the certificate that a kubelet is given, or signs for
// itself, where the cluster issues none.
func (k Kubelet) client() (*http.Client, error) {
	config := rest.CopyConfig(k.Credentials)
	if config.CAFile != "" {
		var err error
		if config.CAData, err = os.ReadFile(config.CAFile); err != nil {
			return nil, err
		}
	}
	args, locate, err := k.commandLine()
	if err != nil {
		return nil, err
	}
	selfSigned, _ := os.ReadFile(locate(servingCertificate(args, locate))) // One that the cluster issued has another name.
	config.CAFile, config.CAData = "", slices.Concat(config.CAData, []byte("\n"), selfSigned)
	config.ServerName = k.Node
	config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	return rest.HTTPClientFor(config)
}

// servingCertificate returns the file that a kubelet with these arguments has its certificate in. Its flags
// override its drop-ins, and those its configuration file.
func servingCertificate(args []string, locate func(path string) string) string {
	flags := pflag.NewFlagSet("kubelet", pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	file, dropIns := flags.String("config", "", ""), flags.String("config-dir", "", "")
	given, dir := flags.String("tls-cert-file", "", ""), flags.String("cert-dir", "/var/lib/kubelet/pki", "")
	_ = flags.Parse(args) // The kubelet has taken them.
	var files []string
	if *dropIns != "" {
		files, _ = filepath.Glob(filepath.Join(locate(*dropIns), "*.conf"))
	}
	var config struct {
		Certificate string `json:"tlsCertFile"`
	}
	for _, name := range slices.Insert(files, 0, locate(*file)) {
		if text, err := os.ReadFile(name); err == nil {
			_ = yaml.Unmarshal(text, &config)
		}
	}
	if config.Certificate != "" && !filepath.IsAbs(config.Certificate) {
		config.Certificate = filepath.Join(filepath.Dir(*file), config.Certificate)
	}
	return cmp.Or(*given, config.Certificate, filepath.Join(*dir, "kubelet.crt"))
}
