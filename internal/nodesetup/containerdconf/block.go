package containerdconf

import (
	"regexp"
	"strings"
)

const (
	blockBegin = "# Added by drover-agent install, which rewrites all down to the closing line."
	blockEnd   = "# End of what drover-agent install added."
)

// A block brings its own first line break, so the text before it need not end in one.
var block = regexp.MustCompile(`(?s)(?:\r?\n)?` + regexp.QuoteMeta(blockBegin) + `.*?` + regexp.QuoteMeta(blockEnd) + `(?:\r?\n)?`)

// WithBlock returns text with lines between two comments: where they were before, or else at its end.
func WithBlock(text, lines string) string {
	marked := strings.ReplaceAll("\n"+blockBegin+"\n"+lines+blockEnd+"\n", "\n", lineEnd(text))
	if block.MatchString(text) {
		return block.ReplaceAllLiteralString(text, marked)
	}
	return text + marked
}

// WithoutBlock undoes WithBlock.
func WithoutBlock(text string) string {
	at := block.FindStringIndex(text)
	if at == nil {
		return text
	}
	before, after := text[:at[0]], text[at[1]:]
	if before != "" && after != "" && !strings.HasSuffix(before, "\n") {
		before += lineEnd(text)
	}
	return before + after
}

func lineEnd(text string) string {
	if strings.Contains(text, "\r\n") {
		return "\r\n"
	}
	return "\n"
}
