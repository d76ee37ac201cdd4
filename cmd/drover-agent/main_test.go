package main

import (
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/transfer/store"
)

func TestABadLimitNamesItsFlag(t *testing.T) {
	for flag, values := range map[string][]string{
		"--bandwidth":     {"fast", "100MB", "100", "100m", "-1Mi", "9Ei", "1e30", ""},
		"--staging-limit": {"64GB", "64", "-1"},
		"--max-outgoing":  {"-1", "1.5", "4000000000"},
		"--max-incoming":  {"many"},
	} {
		for _, value := range values {
			assert.ErrorContains(t, newCommand().ParseFlags([]string{flag, value}), flag, value)
		}
	}
	command := newCommand()
	require.NoError(t, command.ParseFlags([]string{"--bandwidth=1.5Gi", "--staging-limit=0"}))
	assert.Equal(t, "1536Mi", command.Flag("bandwidth").Value.String())
}

func TestEveryFlagIsInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../docs/reference/settings.md")
	require.NoError(t, err)
	flags := regexp.MustCompile(`(?m)^ +(--[a-z-]+)`).FindAllStringSubmatch(newCommand().LocalFlags().FlagUsages(), -1)
	require.NotEmpty(t, flags)
	for _, flag := range flags {
		assert.Contains(t, string(manual), "| `"+flag[1]+"` |")
	}
}

func TestTheAgentKnowsEachCloudsBuckets(t *testing.T) {
	for _, address := range []string{"s3://bucket", "gs://bucket", "azblob://container"} {
		assert.NoError(t, store.CheckURL(address))
	}
}
