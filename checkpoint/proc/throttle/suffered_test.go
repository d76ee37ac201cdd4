package throttle

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheTimeOfEveryCgroupAboveCountsInEitherUnit(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(root, "pods/pod/container"), 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(root, "pods/pod/container/cpu.stat"), []byte("nr_throttled 7\nthrottled_time 2000000000\n"), 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(root, "pods/cpu.stat"), []byte("usage_usec 9\nthrottled_usec 3000\n"), 0o644))

	assert.Equal(t, 2003*time.Millisecond, sufferedBelow(root, filepath.Join(root, "pods/pod/container")))
}
