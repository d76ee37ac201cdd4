package node

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheKubeletsCertificateIsFoundWhereverItIsNamed(t *testing.T) {
	root := t.TempDir()
	locate := func(path string) string { return filepath.Join(root, path) }
	require.NoError(t, os.MkdirAll(locate("/etc/more"), 0o700))
	for name, text := range map[string]string{
		"/etc/plain.yaml":    "maxPods: 9",
		"/etc/relative.json": `{"tlsCertFile": "certs/a.crt"}`,
		"/etc/more/1.conf":   "tlsCertFile: /b.crt",
		"/etc/more/2.conf":   "maxPods: 9",
	} {
		require.NoError(t, os.WriteFile(locate(name), []byte(text), 0o600))
	}
	for args, want := range map[string]string{
		"--v=2 --config /etc/plain.yaml":                     "/var/lib/kubelet/pki/kubelet.crt",
		"--cert-dir=/pki":                                    "/pki/kubelet.crt",
		"--config=/etc/relative.json --cert-dir=/pki":        "/etc/certs/a.crt",
		"--config=/etc/relative.json --config-dir=/etc/more": "/b.crt",
		"--tls-cert-file=/c.crt --config=/etc/relative.json": "/c.crt",
	} {
		assert.Equal(t, want, servingCertificate(strings.Fields(args), locate), args)
	}
}
