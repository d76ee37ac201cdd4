package containerdconf

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/internal/layout"
)

// The end-to-end tests give more configurations to containerd itself.

func dropIn(t *testing.T) string {
	text, err := layout.Read("../../../deploy/node/drover.toml")
	require.NoError(t, err)
	return text
}

func write(t *testing.T, files Files) {
	for path, text := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
}

func TestABrokenConfigurationNamesItsLine(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config.toml")
	for text, want := range map[string]string{
		"version = 3\n\n[plugins\n":           ":3: ",
		"# Ours.\r\nversion = 5\r\n":          ":2: version 5",
		"version = 3\nimports = 'one.toml'\n": ":2: ",
		"\nversion = \"3\"\n":                 ":2: ",
		"\ufeffversion = 3\n":                 ":1: containerd cannot read a file that begins with a byte order mark",
	} {
		write(t, Files{path: text})
		_, err := Add(path, dropIn(t))
		assert.ErrorContains(t, err, path+want, text)
	}
}

func TestAnImportThatCoversTheDropInLeavesTheFileAlone(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "config.toml")
	write(t, Files{path: "version = 2\nimports = ['" + dir + "/config.d/*.toml']\n"})
	files, err := Add(path, dropIn(t))
	require.NoError(t, err)
	require.Len(t, files, 1)
	assert.Contains(t, files[dir+"/config.d/drover.toml"], "version = 2\n\n[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.drover]")
}

func TestTheTemplateOfK3s(t *testing.T) {
	const own = "{{ template \"base\" . }}\r\n\r\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.crun]\r\nruntime_type = 'io.containerd.runc.v2'"
	for _, c := range []struct{ rendered, name, text, table string }{
		{"version = 3\n", "config-v3.toml.tmpl", "", newTable},
		{"version = 3\n", "config-v3.toml.tmpl", own, newTable},
		{"version = 2\n", "config.toml.tmpl", "", oldTable},
		{"version = 2\n", "config.toml.tmpl", "{{ template \"base\" . }}\n", oldTable},
	} {
		dir := t.TempDir()
		path, template := filepath.Join(dir, "config.toml"), filepath.Join(dir, c.name)
		if write(t, Files{path: c.rendered}); c.text != "" {
			write(t, Files{template: c.text})
		}
		added, err := AddToTemplate(path, dropIn(t))
		require.NoError(t, err)
		assert.True(t, strings.HasPrefix(added[template], c.text))
		assert.Equal(t, 1, strings.Count(added[template], `{{ template "base" . }}`))
		assert.Contains(t, added[template], "\n["+c.table+".containerd.runtimes.drover]")
		assert.NotContains(t, added[template], "version =")

		write(t, added)
		again, err := AddToTemplate(path, dropIn(t))
		require.NoError(t, err)
		assert.Equal(t, added, again)
		removed, err := RemoveFromTemplate(path)
		require.NoError(t, err)
		assert.Equal(t, Files{template: c.text}, removed)
	}
}

func TestLinesAddedAfterABlockSurviveIt(t *testing.T) {
	text := WithBlock(WithBlock("before", "old\n")+"after\n", "new\n")
	assert.NotContains(t, text, "old\n")
	assert.Equal(t, "before\nafter\n", WithoutBlock(text))
}
