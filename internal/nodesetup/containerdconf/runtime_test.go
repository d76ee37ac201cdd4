package containerdconf

import (
	"maps"
	"path/filepath"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/internal/layout"
)

// dropInFor returns the drop-in for those files, of which the main one is config.toml.
func dropInFor(t *testing.T, files Files) string {
	dir := t.TempDir()
	for name, text := range files {
		write(t, Files{filepath.Join(dir, name): text})
	}
	changes, err := Add(filepath.Join(dir, "config.toml"), dropIn(t))
	require.NoError(t, err)
	write(t, changes)
	again, err := Add(filepath.Join(dir, "config.toml"), dropIn(t))
	require.NoError(t, err)
	assert.Subset(t, changes, again, "a second run would restart containerd")
	return changes[filepath.Join(dir, "conf.d", dropInName)]
}

func TestEachPlatformGetsTheTableThatItsContainerdReads(t *testing.T) {
	for name, want := range map[string]struct{ version, table, inherited string }{
		"eks":            {"3", newTable, "base_runtime_spec = '/etc/containerd/base-runtime-spec.json'\noptions = {BinaryName = '/usr/sbin/runc'}\n"},
		"eks-gpu":        {"2", oldTable, "options = {BinaryName = '/usr/bin/nvidia-container-runtime'}\n"},
		"gke":            {"2", oldTable, "pod_annotations = ['drover.dev/*']\n"},
		"aks-ubuntu":     {"2", oldTable, "options = {BinaryName = '/usr/bin/runc'}\n"},
		"aks-azurelinux": {"2", newTable, "options = {BinaryName = '/usr/bin/runc'}\n"},
		"kind":           {"2", oldTable, "base_runtime_spec = '/etc/containerd/cri-base.json'\n"},
	} {
		sample, err := layout.Read("testdata/" + name + ".toml")
		require.NoError(t, err)
		got := dropInFor(t, Files{"config.toml": sample})
		assert.Contains(t, got, "version = "+want.version+"\n\n["+want.table+".containerd.runtimes.drover]\n", name)
		assert.True(t, strings.HasSuffix(got, want.inherited), "%s:\n%s", name, got)
	}
}

func TestWhatTheRuntimeInherits(t *testing.T) {
	const (
		top   = "version = 3\nimports = ['conf.d/*.toml']\n[" + newTable + ".containerd]\n"
		stock = "runtimes.runc.runtime_type = 'io.containerd.runc.v2'\n"
	)
	for name, c := range map[string]struct {
		main, imported string
		want           table
	}{
		"no empty values": {main: stock + "runtimes.runc.base_runtime_spec = ''\nruntimes.runc.container_annotations = []\nruntimes.runc.options = {IoUid = 0, Root = ''}"},
		"not the choice of shim": {
			main: stock + "runtimes.runc.runtime_path = '/bin/shim'\nruntimes.runc.cgroup_writable = true", want: table{"cgroup_writable": true},
		},
		"annotations beside its own": {
			main: stock + "runtimes.runc.pod_annotations = ['example.com/*']", want: table{"pod_annotations": []any{"drover.dev/*", "example.com/*"}},
		},
		"no binary that cannot restore": {
			main: stock + "runtimes.runc.options = {BinaryName = '/usr/bin/crun', NoPivotRoot = true}", want: table{"options": table{"NoPivotRoot": true}},
		},
		"from runc if the default has another shim": {
			main: "default_runtime_name = 'kata'\nruntimes.kata = {runtime_type = 'io.containerd.kata.v2', base_runtime_spec = '/kata'}\nruntimes.runc.base_runtime_spec = '/runc'",
			want: table{"base_runtime_spec": "/runc"},
		},
		"what imports add": {
			main: stock + "runtimes.runc.options = {Root = '/old', NoNewKeyring = true}", imported: "runtimes.runc.options.Root = '/new'",
			want: table{"options": table{"Root": "/new", "NoNewKeyring": true}},
		},
		"nothing that the operator gave it": {main: stock + "runtimes.runc.options.Root = '/usual'\nruntimes.drover.options.Root = '/own'"},
	} {
		var got header
		require.NoError(t, toml.Unmarshal([]byte(dropInFor(t, Files{"config.toml": top + c.main, "conf.d/more.toml": top + c.imported})), &got), name)
		runtime := got.Plugins.New.Containerd.ByName["drover"]
		assert.Equal(t, "io.containerd.drover.v2", runtime["runtime_type"], name)
		assert.Equal(t, layout.DefaultRoot+"/"+layout.Shim, runtime["runtime_path"], name)
		want := table{"runtime_type": runtime["runtime_type"], "runtime_path": runtime["runtime_path"], "pod_annotations": []any{"drover.dev/*"}}
		maps.Copy(want, c.want)
		assert.Equal(t, want, runtime, name)
	}
}
