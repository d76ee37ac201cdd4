// Package manual reads the commands out of docs/, so that tests run them as they are written.
package manual

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")

// Blocks returns the shell blocks of a page's section, or of all of it if that is empty. There must be some.
func Blocks(t *testing.T, page, section string) (scripts []string) {
	t.Helper()
	content, err := os.ReadFile("../../docs/" + page)
	require.NoError(t, err)
	text := string(content)
	if section != "" {
		_, text, _ = strings.Cut(text, "\n## "+section+"\n")
		text, _, _ = strings.Cut(text, "\n## ")
	}
	for _, block := range shellBlock.FindAllStringSubmatch(text, -1) {
		scripts = append(scripts, block[1])
	}
	require.NotEmpty(t, scripts, "%s %s", page, section)
	return scripts
}

// Script is all those blocks in one.
func Script(t *testing.T, page, section string) string {
	t.Helper()
	return strings.Join(Blocks(t, page, section), "")
}
