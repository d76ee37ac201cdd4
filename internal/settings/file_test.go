package settings

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type values struct {
	bandwidth int64
	dir       string
}

type reader func(path string) ([]Setting, error)

func readFlags(path string) ([]Setting, error) { return ReadEnvironment(path, "DROVER_AGENT_FLAGS") }

func load(t *testing.T, read reader, text string) (v values, err error) {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.Var(Bytes{Value: &v.bandwidth, Least: 1 << 20}, "bandwidth", "")
	flags.StringVar(&v.dir, "dir", "", "")
	settings, err := read(path)
	if err == nil {
		err = Apply(flags, settings)
	}
	return v, err
}

func TestFilesReadTheSameHoweverTheyWereSaved(t *testing.T) {
	formatted, err := FormatYAML([]Setting{{Name: "dir", Value: "old"}, {Name: "bandwidth", Value: "2Mi"}, {Name: "dir", Value: "/a b"}})
	require.NoError(t, err)
	for _, c := range []struct {
		read reader
		text string
	}{
		{ReadYAML, string(formatted)},
		{ReadYAML, "\ufeff# Ours.\r\n---\r\nbandwidth: \"2Mi\"  # At night.\r\n\r\ndir: /a b"},
		{ReadYAML, "  bandwidth: 2097152\n  dir: '/a b'\n---\n"},
		{ReadYAML, `{"bandwidth": "2Mi", "dir": "/a b"}`},
		{readFlags, "GOMAXPROCS=2\n# DROVER_AGENT_FLAGS=--old\nDROVER_AGENT_FLAGS=\"--bandwidth=2Mi --dir='/a b'\"\n"},
		{readFlags, "; Don't.\r\nDROVER_AGENT_FLAGS = --bandwidth 2Mi \\\r\n  --dir \"/a b\"\r\n"},
		{readFlags, "DROVER_AGENT_FLAGS=--old=1\nDROVER_AGENT_FLAGS='--bandwidth=2Mi\n  --dir=\"/a b\"'"},
	} {
		got, err := load(t, c.read, c.text)
		require.NoError(t, err, c.text)
		assert.Equal(t, values{2 << 20, "/a b"}, got, c.text)
	}
	for _, empty := range []string{"", "# Nothing yet.\n", "---\n"} {
		_, err := load(t, ReadYAML, empty)
		assert.NoError(t, err)
	}
}

func TestABadSettingNamesItsLine(t *testing.T) {
	for _, c := range []struct {
		read       reader
		text, want string
	}{
		{ReadYAML, "dir: /a\n\nband-width: 2Mi\n", `file:3: unknown setting "band-width"`},
		{ReadYAML, "dir: /a\r\nbandwidth: 2MB\r\n", `file:2: bandwidth cannot be "2MB": want a quantity`},
		{ReadYAML, "dir: /a\ndir: /b\n", "file:2: dir is already set in line 1"},
		{ReadYAML, "# Ours.\ndir:\n", "file:2: dir needs one plain value"},
		{ReadYAML, "dir: [a, b]\n", "file:1: dir needs one plain value"},
		{ReadYAML, "\nbandwidth=2Mi\n", "file:2: want lines of NAME: VALUE"},
		{ReadYAML, "dir: /a\n\tbandwidth: 2Mi\n", "line 2"},
		{readFlags, "DROVER_AGENT_FLAGS=\"--dir=/a\n --band-width=2Mi\"\n", `file:2: unknown setting "band-width"`},
		{readFlags, "\nDROVER_AGENT_FLAGS=--bandwidth\n", "file:2: want --NAME=VALUE"},
		{readFlags, "DROVER_AGENT_FLAGS=\"--dir=/a\n", "file:1: a quote is not closed"},
		{readFlags, "export DROVER_AGENT_FLAGS=--dir=/a\n", `file:1: "export DROVER_AGENT_FLAGS" has no effect`},
		{readFlags, "\n\nDROVER_FLAGS=--dir=/a\n", `file:3: "DROVER_FLAGS" has no effect`},
	} {
		_, err := load(t, c.read, c.text)
		assert.ErrorContains(t, err, c.want, c.text)
	}
}
