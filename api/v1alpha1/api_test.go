package v1alpha1

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"drover.dev/drover/internal/errclass"
)

func TestEveryReasonIsExplainedInTheManual(t *testing.T) {
	source, err := os.ReadFile("reasons.go")
	require.NoError(t, err)
	var declared, explained []Reason
	for _, match := range regexp.MustCompile(`Reason = "(\w+)"`).FindAllSubmatch(source, -1) {
		declared = append(declared, Reason(match[1]))
	}
	var want strings.Builder
	for _, info := range Reasons() {
		explained = append(explained, info.Reason)
		fmt.Fprintf(&want, "| `%s` | %s | %s | %s |\n", info.Reason, info.Recourse, info.Meaning, info.Advice)
	}
	assert.ElementsMatch(t, declared, explained)

	manual, err := os.ReadFile("../../docs/reference/reasons.md")
	require.NoError(t, err)
	_, table, _ := strings.Cut(string(manual), "|---|---|---|---|\n")
	assert.Equal(t, want.String(), table, "the last table of docs/reference/reasons.md")
}

func TestAHookNamesOnlyAPortAndAPath(t *testing.T) {
	pod := netip.MustParseAddr("fd00::5")
	for text, url := range map[string]string{
		"8080/handoff":      "http://[fd00::5]:8080/handoff",
		" 80/a/b\r\n":       "http://[fd00::5]:80/a/b",
		"80/":               "http://[fd00::5]:80/",
		"80//@example.org/": "http://[fd00::5]:80//@example.org/",
	} {
		hook, err := ParseHook(text)
		require.NoError(t, err, text)
		assert.Equal(t, url, hook.URL(pod))
	}
	for _, text := range []string{"", "8080", "/path", "0/path", "65536/path", "-1/path", "http://host/path", "80@host/path", "80/a b", "80/a?b", "80/" + strings.Repeat("a", 2000)} {
		_, err := ParseHook(text)
		assert.Error(t, err, text)
	}
}

func TestALongMessageIsCutToValidText(t *testing.T) {
	message := Problemf(ReasonDumpFailed, "x%s", strings.Repeat("é", 4096)).Message
	assert.Less(t, len(message), 4096+10)
	assert.True(t, utf8.ValidString(message))
}

func TestAClassedErrorBecomesTheReasonOfItsName(t *testing.T) {
	problem := ProblemOf(fmt.Errorf("in main: %w", errclass.Device.Errorf("it uses %s", "a GPU")), ReasonNodeError)
	assert.Equal(t, &Problem{ReasonDevice, "it uses a GPU"}, problem)
	assert.Equal(t, errclass.Device, errclass.Of(problem, "").Class)

	source, err := os.ReadFile("../../internal/errclass/errclass.go")
	require.NoError(t, err)
	classes := regexp.MustCompile(`Class = "(\w+)"`).FindAllSubmatch(source, -1)
	require.NotEmpty(t, classes)
	for _, class := range classes {
		assert.NotEmpty(t, Reason(class[1]).Info().Meaning, "%s is no reason", class[1])
	}
}
