package probe

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/util/validation"
)

var malformedReplies = map[string]string{
	``:                      "not the JSON",
	`{"conditions": []} {}`: "not the JSON",
	`{}`:                    `no list "conditions"`,
	`{"conditions": [{}]}`:  `the type ""`,
	`{"conditions": [{"type": "a/b", "status": "True"}]}`:                                               `the type "a/b"`,
	`{"conditions": [{"type": "A", "status": true}]}`:                                                   "not the JSON",
	`{"conditions": [{"type": "A", "status": "True"}, {"type": "A", "status": "False"}]}`:               "twice",
	`{"conditions": [{"type": "A", "status": "True", "message": "` + strings.Repeat("m", 1025) + `"}]}`: "longer than",
}

func TestAMalformedReplyIsNamed(t *testing.T) {
	for reply, cause := range malformedReplies {
		_, err := parseReply([]byte(reply))
		assert.ErrorContains(t, err, cause, reply)
	}
}

func FuzzParseReply(f *testing.F) {
	f.Add(`{"conditions": [{"type": "Leader", "status": "True", "reason": "Primary", "other": 1}]}`)
	for reply := range malformedReplies {
		f.Add(reply)
	}
	f.Fuzz(func(t *testing.T, reply string) {
		conditions, _ := parseReply([]byte(reply))
		require.LessOrEqual(t, len(conditions), maxConditions)
		for _, condition := range conditions {
			require.True(t, isProbed(condition))
			require.Empty(t, validation.IsQualifiedName(string(condition.Type)))
		}
	})
}
