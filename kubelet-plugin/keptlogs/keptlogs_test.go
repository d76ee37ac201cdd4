package keptlogs

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/types"
)

func TestLogsAreBoundedInSizeAndNumber(t *testing.T) {
	dir, staging := t.TempDir(), t.TempDir()
	require.NoError(t, Dir(dir).Keep("no-logs", 1, staging))
	assert.NoFileExists(t, filepath.Join(dir, "no-logs"))

	require.NoError(t, os.Mkdir(filepath.Join(staging, "main"), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(staging, "main/dump.log"), []byte("first"+strings.Repeat(".", maxTail)+"last"), 0o600))
	require.NoError(t, Dir(dir).Keep("oldest", 1, staging))
	require.NoError(t, Dir(dir).Keep("oldest", 2, staging))
	kept, err := os.ReadFile(filepath.Join(dir, "oldest"))
	require.NoError(t, err)
	assert.True(t, strings.Contains(string(kept), "last\n==> attempt 2, container main, dump.log\n"))
	assert.False(t, strings.Contains(string(kept), "first"))

	require.NoError(t, os.Chtimes(filepath.Join(dir, "oldest"), time.Time{}, time.Now().Add(-time.Hour)))
	for i := range maxMigrations {
		require.NoError(t, Dir(dir).Keep(types.UID(fmt.Sprint(i)), 1, staging))
	}
	assert.NoFileExists(t, filepath.Join(dir, "oldest"))
	assert.FileExists(t, filepath.Join(dir, "0"))
}
