package probe

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"drover.dev/drover/api/v1alpha1"
)

// The limits of a reply.
const (
	maxReplyBytes   = 32 << 10
	maxConditions   = 16
	maxReasonBytes  = 128
	maxMessageBytes = 1024
)

// parseReply returns the pod conditions of a probe's reply, without their times.
func parseReply(body []byte) ([]corev1.PodCondition, error) {
	if len(body) > maxReplyBytes {
		return nil, fmt.Errorf("it is longer than %d bytes", maxReplyBytes)
	}
	var reply struct {
		Conditions []struct{ Type, Status, Reason, Message string }
	}
	if err := json.Unmarshal(body, &reply); err != nil {
		return nil, fmt.Errorf("it is not the JSON of a list of conditions: %w", err)
	}
	if reply.Conditions == nil {
		return nil, errors.New(`it has no list "conditions"`)
	}
	if len(reply.Conditions) > maxConditions {
		return nil, fmt.Errorf("it has %d conditions, and may have %d", len(reply.Conditions), maxConditions)
	}
	conditions := []corev1.PodCondition{}
	for _, entry := range reply.Conditions {
		kind, status := corev1.PodConditionType(v1alpha1.ProbeConditionPrefix+entry.Type), corev1.ConditionStatus(entry.Status)
		switch {
		case len(validation.IsQualifiedName(string(kind))) > 0:
			return nil, fmt.Errorf("the type %.80q is not 1 to 63 letters, digits, dashes, dots and underscores", entry.Type)
		case slices.ContainsFunc(conditions, func(c corev1.PodCondition) bool { return c.Type == kind }):
			return nil, fmt.Errorf("it has the type %s twice", entry.Type)
		case status != corev1.ConditionTrue && status != corev1.ConditionFalse && status != corev1.ConditionUnknown:
			return nil, fmt.Errorf("the status of %s is %.80q, not True, False or Unknown", entry.Type, entry.Status)
		case len(entry.Reason) > maxReasonBytes || len(entry.Message) > maxMessageBytes:
			return nil, fmt.Errorf("the reason of %s is longer than %d bytes, or its message than %d", entry.Type, maxReasonBytes, maxMessageBytes)
		}
		conditions = append(conditions, corev1.PodCondition{Type: kind, Status: status, Reason: entry.Reason, Message: entry.Message})
	}
	return conditions, nil
}

func isProbed(condition corev1.PodCondition) bool {
	return strings.HasPrefix(string(condition.Type), v1alpha1.ProbeConditionPrefix)
}
