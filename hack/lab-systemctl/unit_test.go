package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseUnit(t *testing.T) {
	root := t.TempDir()
	locate := func(name string) string { return root + name }
	require.NoError(t, os.WriteFile(locate("/flags"), []byte("# An operator's.\nMORE=\"-c -d\"\n"), 0o644))
	service, err := parseUnit(strings.NewReader(`[Unit]
Description=A node's agent
[Service]
Environment="FLAGS=-a -b" DIR=/x
EnvironmentFile=-/missing
EnvironmentFile=/flags
StateDirectory=drover
ExecStart=/bin/agent --name "two words" \
  $FLAGS $UNSET --dir=${DIR} $MORE
`), locate)
	require.NoError(t, err)
	assert.Equal(t, serviceUnit{
		command:     []string{"/bin/agent", "--name", "two words", "-a", "-b", "--dir=/x", "-c", "-d"},
		env:         []string{"FLAGS=-a -b", "DIR=/x", "MORE=-c -d"},
		directories: []string{"/var/lib/drover"},
	}, service)

	_, err = parseUnit(strings.NewReader("[Service]\nRestart=always\n"), locate)
	assert.ErrorContains(t, err, "no ExecStart")
}
