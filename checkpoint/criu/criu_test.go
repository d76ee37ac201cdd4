package criu

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/checkpoint/bundle"
)

func TestAnErrorCarriesCRIUsOwnLines(t *testing.T) {
	path, failed := filepath.Join(t.TempDir(), "dump.log"), errors.New("exit status 1")
	assert.Equal(t, failed, WithLog(failed, path))

	require.NoError(t, os.WriteFile(path, []byte(`(00.001) Error (criu/util.c:1): Can't raise RLIMIT_NOFILE
(00.002) Warn  (criu/a.c:2): harmless
(00.003) Error (criu/sk-inet.c:3): inet: Unsupported proto 262
(00.004)      1: Error (criu/cr-dump.c:4): Dumping FAILED.
`), 0o600))
	assert.EqualError(t, WithLog(failed, path),
		"CRIU: Error (criu/sk-inet.c:3): inet: Unsupported proto 262; Error (criu/cr-dump.c:4): Dumping FAILED. (exit status 1)")
}

func TestAPodCannotChooseItsCRIUOptions(t *testing.T) {
	b := bundle.Bundle(t.TempDir())
	require.NoError(t, os.WriteFile(b.File("config.json"), []byte(`{"annotations": {"org.criu.config": "/mine", "a": "b"}, "future": [1]}`), 0o600))
	require.NoError(t, Adopt(b))
	config, err := os.ReadFile(b.File("config.json"))
	require.NoError(t, err)
	assert.JSONEq(t, `{"annotations": {"org.criu.config": "`+b.File(configFile)+`", "a": "b"}, "future": [1]}`, string(config))
}

func TestTheShippedConfigurationHasTheDumpOptions(t *testing.T) {
	shipped, err := os.ReadFile("../../deploy/node/runc.conf")
	require.NoError(t, err)
	assert.Subset(t, strings.Split(string(shipped), "\n"), DumpOptions())
}
