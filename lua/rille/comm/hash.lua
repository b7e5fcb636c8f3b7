--- A hash by which ranks compare texts. It shows accidents, not tampering, and is exact in a double.
---@param text string
---@param hash number of what came before the text
---@return number
return function(text, hash)
  for i = 1, #text do
    hash = (hash * 257 + text:byte(i)) % (2 ^ 44 - 17)
  end
  return hash
end
