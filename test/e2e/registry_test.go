package e2e

import (
	"archive/tar"
	"bytes"
	"io"
	"net"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	oci "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/api/v1alpha1"
	"drover.dev/drover/hack/lab/image"
	. "drover.dev/drover/test/harness"
)

// registryAddress is on each node's loopback, where containerd needs no TLS.
const registryAddress = "localhost:5000"

// registry has blobs by their digests and manifests by their tags.
type registry struct{ content sync.Map }

func startRegistry(t *testing.T) *registry {
	r := &registry{}
	for _, node := range Lab.Nodes {
		var listener net.Listener
		require.NoError(t, node.InNetwork(func() (err error) { listener, err = net.Listen("tcp", "127.0.0.1:5000"); return err }))
		t.Cleanup(func() { _ = listener.Close() })
		go func() { _ = http.Serve(listener, r) }()
	}
	return r
}

func (r *registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	content, found := r.content.Load(path.Base(request.URL.Path))
	if !found {
		http.NotFound(w, request)
		return
	}
	w.Header().Set("Content-Type", oci.MediaTypeImageManifest)
	http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(content.([]byte)))
}

// push points the image's tag at it, and returns its digest.
func (r *registry) push(t *testing.T, spec image.Spec) string {
	archive := filepath.Join(t.TempDir(), "image.tar")
	require.NoError(t, image.Write(archive, spec))
	digests, err := image.Digests(archive)
	require.NoError(t, err)
	content, err := os.ReadFile(archive)
	require.NoError(t, err)
	in := tar.NewReader(bytes.NewReader(content))
	for header, err := in.Next(); err == nil; header, err = in.Next() {
		blob, err := io.ReadAll(in)
		require.NoError(t, err)
		r.content.Store("sha256:"+path.Base(header.Name), blob)
	}
	manifest, _ := r.content.Load(digests[spec.Name].String())
	r.content.Store(spec.Name[strings.LastIndex(spec.Name, ":")+1:], manifest)
	return digests[spec.Name].String()
}

func TestAPodWhoseTagHasMovedGetsItsImageByDigest(t *testing.T) {
	Long(t)
	t.Parallel()
	s := NewSpace(t)
	registry := startRegistry(t)
	spec := image.Spec{Name: registryAddress + "/" + s.Namespace + ":stable", Busybox: Lab.Busybox(), Entrypoint: []string{"sleep", "1d"}}
	first := registry.push(t, spec)
	pod := SubjectPod("pulled")
	pod.Spec.Containers[0].Image = spec.Name
	pod = s.Start(pod)
	spec.Entrypoint = []string{"sleep", "2d"}
	registry.push(t, spec)

	_, moved := s.Succeeded(s.Begin(Live(pod, Node2.Name)), v1alpha1.StrategyLive)

	assert.Equal(t, spec.Name+"@"+first, moved.Spec.Containers[0].Image)
	assert.Equal(t, "sleep 1d", s.Kubectl("exec", moved.Name, "--", "xargs", "-0", "-a", "/proc/1/cmdline"))
}
