# frozen_string_literal: true

# Places the orders on standard input with ActiveRecord. It never retries.

require 'active_record'

# What a customer has asked for.
class Order < ActiveRecord::Base
  has_many :lines
end

# One item of an order.
class Line < ActiveRecord::Base
  belongs_to :order
end

def place(reference, items)
  order = Order.create!(reference:, lines: Array.new(items) { Line.new(reference:, item: _1) })
  [order, *order.lines].map(&:id)
end

$stdout.sync = true
# ActiveRecord rolls back after a failed COMMIT, and the server would warn of each such ROLLBACK.
ActiveRecord::Base.establish_connection(adapter: 'postgresql', min_messages: 'error')
puts ActiveRecord.version

$stdin.each_line do |request|
  puts "placed #{place(*request.split.map { Integer(_1) }).join(',')}"
rescue ActiveRecord::ActiveRecordError => e
  puts "#{e.cause.try(:result)&.error_field(PG::PG_DIAG_SQLSTATE) || 'none'} #{e.message.split.join(' ')}"
end
