package node

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestThresholdsAreReadAsTheKubeletDoes(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.Mkdir(root+"/conf.d", 0o700))
	for name, text := range map[string]string{
		"plain.yaml":        "maxPods: 9\n",
		"own.json":          `{"evictionHard": {"nodefs.available": "300"}}`,
		"merged.yaml":       "mergeDefaultEvictionSettings: true\nevictionHard: {nodefs.available: 2.5%}\n",
		"soft.yaml":         "evictionSoft: {nodefs.available: 20%, imagefs.available: 1%}\n",
		"conf.d/1.conf":     "evictionHard: {imagefs.available: 1k}\n",
		"conf.d/2.conf":     "evictionHard: {imagefs.available: 100%}\n",
		"conf.d/3.conf.old": "evictionHard: {imagefs.available: 1k}\n",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(root, name), []byte(text), 0o600))
	}
	locate := func(path string) string { return filepath.Join(root, path) }
	for args, want := range map[string][2]int64{
		"--v 2 --fail-swap-on":                      {100, 150},
		"--rotate-certificates --config plain.yaml": {100, 150},
		"--config=own.json":                         {300, 0},
		"--config=merged.yaml":                      {25, 150},
		"--config=soft.yaml":                        {200, 150},
		"--config=own.json --config-dir=conf.d":     {300, 0},
		"--config-dir=conf.d":                       {100, 0},
		"--config=own.json --eviction-hard=memory.available<1Gi,imagefs.available<7% --eviction-soft nodefs.available<9": {9, 70},
	} {
		read, err := readThresholds(strings.Fields(args), locate)
		require.NoError(t, err, args)
		assert.Equal(t, want, [2]int64{read.floor(nodeBytes, 1000), read.floor(imageBytes, 1000)}, args)
	}
	_, err := readThresholds([]string{"--config=absent"}, locate)
	assert.ErrorContains(t, err, "absent")
}
