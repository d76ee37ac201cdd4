package held

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestADataLinkDoesNotMakeAClaimAConfigMap(t *testing.T) {
	volumes := filepath.Join(t.TempDir(), "pods/uid/volumes")
	for name, want := range map[string]origin{
		"kubernetes.io~configmap/a":          fromVolume,
		"kubernetes.io~projected/a":          fromVolume,
		"kubernetes.io~csi/Ephemeral/mount":  fromVolume,
		"kubernetes.io~csi/Persistent/mount": fromElsewhere,
		"kubernetes.io~nfs/a":                fromElsewhere,
	} {
		volume := filepath.Join(volumes, name)
		require.NoError(t, os.MkdirAll(volume, 0o755))
		require.NoError(t, os.Symlink("..2026", filepath.Join(volume, dataLink)))
		above := filepath.Dir(volume)
		require.NoError(t, os.WriteFile(filepath.Join(above, "vol_data.json"), []byte(`{"volumeLifecycleMode":"`+filepath.Base(above)+`"}`), 0o644))
		assert.Equal(t, want, classify("/data", volume, nil).origin, name)
	}
}
